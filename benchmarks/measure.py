"""This module holds the timing helpers and the result row that all benchmarks share."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hotrows

# A call gets the number of its repeat, so that it can rotate through inputs and miss the caches.
Call = Callable[[int], object]
HEADING = "| work | hotrows | peer | result | target | |\n|---|---|---|---|---|---|"


class Figure(NamedTuple):
    """A `Figure` is one row of a results table: a measurement, its peer's, and their target."""

    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool

    def __str__(self) -> str:
        return f"| {' | '.join(self[:5])} | {'' if self.met else 'MISSED'} |"


def print_table(results: Iterable[Figure | str]) -> tuple[str, list[Figure]]:
    """Print each figure as soon as it is measured, and return the whole table and the figures.

    A string is not printed. It is Markdown that follows the returned table.
    """
    figures: list[Figure] = []
    notes = []
    for result in results:
        if isinstance(result, str):
            notes.append(result)
        else:
            print(result if figures else f"{HEADING}\n{result}", flush=True)
            figures.append(result)
    return "\n\n".join(["\n".join([HEADING, *map(str, figures)]), *notes]), figures


def criteo_shapes() -> list[tuple[int, int]]:
    """Return each Criteo table's row count and bag size, or nothing without criteo.json."""
    folder = Path(os.environ.get("HOTROWS_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not (folder / "criteo.json").exists():
        print(
            "Skipping Criteo: set HOTROWS_TEST_DATA to the folder with criteo.json", file=sys.stderr
        )
        return []
    criteo = json.loads((folder / "criteo.json").read_text())
    return list(zip(criteo["table_sizes"], criteo["multi_hot_sizes"], strict=True))


def micros(value: float) -> str:
    return f"{value:,.2f} µs" if value < 20 else f"{value:,.0f} µs"


def latencies(table: hotrows.Table, rows: int, *, lookups: int, ids: int) -> list[float]:
    """Return the microseconds of each lookup of random ids."""
    times = []
    for batch in np.random.default_rng(0).integers(rows, size=(lookups, ids)):
        began = time.perf_counter()
        table.lookup(batch)
        times.append(1e6 * (time.perf_counter() - began))
    return times


def call_times(*calls: Call, repeats: int, rounds: int = 5) -> list[float]:
    """Return each call's median microseconds. Calls alternate, so drift affects them equally."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            for repeat in range(turn * repeats, (turn + 1) * repeats):
                began = time.perf_counter()
                call(repeat)
                if turn:  # The first turn is a warm-up.
                    taken.append(1e6 * (time.perf_counter() - began))
    return [statistics.median(taken) for taken in times]
