"""Timing, and the figures that come of it."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# Takes the number of the repeat, so that it can rotate through inputs and so miss the caches.
Call = Callable[[int], object]


class Figure(NamedTuple):
    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool

    def __str__(self) -> str:
        return f"| {' | '.join(self[:5])} | {'' if self.met else 'MISSED'} |"


def micros(value: float) -> str:
    return f"{value:,.2f} µs" if value < 20 else f"{value:,.0f} µs"


def call_times(*calls: Call, repeats: int, rounds: int = 5) -> list[float]:
    """Return each call's median microseconds. They take turns, so that drift hits all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            for repeat in range(turn * repeats, (turn + 1) * repeats):
                began = time.perf_counter()
                call(repeat)
                if turn:  # The first warms up.
                    taken.append(1e6 * (time.perf_counter() - began))
    return [statistics.median(taken) for taken in times]
