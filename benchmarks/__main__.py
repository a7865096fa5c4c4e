"""This command runs the named benchmarks, or all of them, and writes their tables to RESULTS.md."""

import argparse
import importlib
import sys
from pathlib import Path
from types import ModuleType

from benchmarks import results
from benchmarks.measure import print_table

# These use the CPU backend whatever --device says, so their sections describe the CPU.
ON_THE_CPU = "cpu", "dense_cpu", "search_cpu"
ON_ANY_DEVICE = (
    *ON_THE_CPU,
    "calls",
    "footprint",
    "growth",
    "overload",
    "isolation",
    "huge_bag",
    "abandoned",
    "many_tables",
    "metrics",
    "log",
    "snapshot",
    "text_files",
    "large_files",
    "shards",
    "soak",
)
ON_A_GPU = (
    "gather",
    "update",
    "keyed",
    "int8",
    "host",
    "dense",
    "dense_networks",
    "dense_lookups",
    "models",
    "search",
)


def module_of(name: str) -> ModuleType:
    (path,) = Path(__file__).parent.glob(f"*/{name}.py")
    return importlib.import_module(f"benchmarks.{path.parent.name}.{name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ON_ANY_DEVICE + ON_A_GPU)}")
    parser.add_argument("--device", default="auto")
    results.add_output_option(parser)
    options = parser.parse_args()
    machine = results.describe_machine(options.device)
    available = ON_ANY_DEVICE + (() if machine.kind == "cpu" else ON_A_GPU)
    if unknown := set(options.names) - set(available):
        parser.error(
            f"{', '.join(unknown)} cannot run on {machine.device}; try {', '.join(available)}"
        )
    all_met = True
    for name in options.names or available:
        module = module_of(name)
        used = results.describe_machine("cpu") if name in ON_THE_CPU else machine
        print(f"\n{name} on {used.device} ({used.hardware})\n")
        table, figures = print_table(module.run(used.device))
        command = f"python -m benchmarks {name} --device {used.kind}"
        body = f"{results.summary_of(module)}\n\n{table}"
        results.write_section(options.output, name, used, command, body)
        all_met &= all(figure.met for figure in figures)
    if not all_met:
        sys.exit("\nSome targets were missed.")


if __name__ == "__main__":
    main()
