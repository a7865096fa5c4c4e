"""This command runs the comparison with Valkey and plain gRPC, and writes it to RESULTS.md."""

import argparse
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator

from benchmarks import results
from benchmarks.measure import print_table
from benchmarks.peers import criteo, neighbours, one_table, report
from benchmarks.peers.clients import Contender
from benchmarks.peers.compiled_client import built_library
from benchmarks.peers.config import Config
from benchmarks.peers.servers import redis_py_client, valkey_server
from benchmarks.peers.timing import MAX_PROCESSES
from benchmarks.processes import synchronized_pool
from hotrows_server._grpc.lanes import io_threads

# Each part is one section of the results. `one_table` is handled apart, because it has a plot.
OTHER_PARTS = {
    "criteo": (criteo, criteo.figures),
    "neighbours": (neighbours, neighbours.figures),
    "two_cores": (neighbours, neighbours.on_two_cores),
}
PARTS = ["one_table", *OTHER_PARTS]
DEFAULTS = {"rows": 10_000_000, "turn": 0.3, "rounds": 4}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--device", default="auto")
    results.add_output_option(parser)
    parser.add_argument(
        "--plot",
        type=results.writable_path,
        help="the plot's file (default: peers-cuda.png or peers-cpu.png beside the results)",
    )
    parser.add_argument("--rows", type=int, help="the number of rows in the table")
    parser.add_argument("--turn", type=float, help="the seconds of one contender's turn")
    parser.add_argument("--rounds", type=int, help="the number of turns for each contender")
    parser.set_defaults(**DEFAULTS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; try {', '.join(PARTS)}")
    return options


@contextlib.contextmanager
def valkey_contenders() -> Iterator[list[Contender]]:
    """Start Valkey with and without I/O threads, since either can be the faster on a given host."""
    threads = max(2, io_threads())
    with valkey_server(1) as plain, valkey_server(threads) as threaded, built_library() as library:
        yield [
            Contender("Valkey, C++", "compiled", plain, library=library),
            Contender(f"Valkey, C++, {threads} threads", "compiled", threaded, library=library),
            Contender(f"Valkey, redis-py, {threads} threads", "redis-py", threaded),
        ]


def main() -> None:
    options = _options()
    machine = results.describe_machine(options.device)
    plot = options.plot or options.output.with_name(f"peers-{machine.kind}.png")
    flags = f"--device {machine.kind}" + "".join(
        f" --{name} {value}"
        for name, default in DEFAULTS.items()
        if (value := getattr(options, name)) != default
    )
    all_met = True
    with valkey_contenders() as valkeys, synchronized_pool(MAX_PROCESSES) as pool:
        with contextlib.closing(redis_py_client(valkeys[0].address)) as client:
            versions = f"Valkey {client.info()['valkey_version']}"
        versions += f", redis-py {importlib.metadata.version('redis')}"
        machine = machine._replace(software=f"{machine.software}, {versions}")
        config = Config(machine.device, options.rows, options.turn, options.rounds, pool, valkeys)
        for name in (part for part in PARTS if part in (options.parts or PARTS)):
            print(f"\n{name} on {machine.device} ({machine.hardware})\n", flush=True)
            if name == "one_table":
                measured = one_table.measure(config)
                print(overview := report.side_by_side(measured), end="\n\n")
                table, figures = print_table(one_table.figures(measured))
                report.draw(measured, machine.hardware, plot)
                link = os.path.relpath(plot, options.output.parent)
                image = f"![Latency against throughput]({link})"
                body = [results.summary_of(one_table), overview, image, table]
            else:
                module, measure = OTHER_PARTS[name]
                table, figures = print_table(measure(config))
                body = [results.summary_of(module), table]
            if figures:  # A part that is skipped for lack of data keeps its earlier section.
                command = f"python -m benchmarks.peers {name} {flags}"
                text = "\n\n".join(body)
                results.write_section(options.output, f"peers {name}", machine, command, text)
            all_met &= all(figure.met for figure in figures)
    if not all_met:
        sys.exit("\nSome targets were missed.")


if __name__ == "__main__":
    main()
