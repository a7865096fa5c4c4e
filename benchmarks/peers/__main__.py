import argparse
import importlib.metadata
import os
import sys
from pathlib import Path

import hotrows_server
from benchmarks.measure import HEADING, Figure
from benchmarks.peers import criteo, neighbours, one_table, report
from benchmarks.peers.clients import Contender
from benchmarks.peers.config import Config
from benchmarks.peers.servers import redis_client, redis_server
from benchmarks.peers.timing import processes
from hotrows_server._rpc.lanes import io_threads

PARTS = {
    "criteo": criteo.figures,
    "neighbours": neighbours.figures,
    "two_cores": neighbours.on_two_cores,
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    names = ["one_table", *PARTS]
    parser.add_argument("parts", nargs="*", help=f"to only print some of {', '.join(names)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="the folder to write to")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--turn", type=float, default=0.3, help="seconds that each is timed for")
    parser.add_argument("--rounds", type=int, default=4, help="of such turns")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; try {', '.join(names)}")
    if not options.docs.is_dir():
        parser.error(f"--docs {options.docs} is not a folder")
    return options


def main() -> None:
    options = _options()
    with hotrows_server.open(device=options.device) as db:
        status = db._status()
    figures: list[Figure] = []
    with redis_server(io_threads()) as address, processes() as pool:
        versions = {name: importlib.metadata.version(name) for name in ("redis", "grpcio")}
        machine = f"{status.device_name}, {len(os.sched_getaffinity(0))} cores"
        about = (
            f"On {machine}; Redis {redis_client(address).info()['redis_version']}, "
            f"redis-py {versions['redis']}, grpcio {versions['grpcio']}."
        )
        print(about, flush=True)
        redis = Contender("Redis", "redis", address)
        config = Config(status.device, options.rows, options.turn, options.rounds, pool, redis)
        if not options.parts or "one_table" in options.parts:
            results = one_table.measure(config)
            figures += one_table.figures(results)
            print("", table := report.side_by_side(results), "", sep="\n")
        print(HEADING, *figures, sep="\n", flush=True)
        for name, part in PARTS.items():
            for figure in part(config) if not options.parts or name in options.parts else ():
                print(figure, flush=True)
                figures.append(figure)
    if not options.parts:
        report.draw(results, machine, options.docs / report.PLOT)
        plot = f"![Latency against throughput]({report.PLOT})"
        targets = "\n".join([HEADING, *map(str, figures)])
        report.write(options.docs / "performance.md", "\n\n".join([about, table, plot, targets]))
    if not all(figure.met for figure in figures):
        sys.exit("\nSome targets were missed.")


if __name__ == "__main__":
    main()
