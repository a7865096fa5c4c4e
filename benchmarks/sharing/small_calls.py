"""This module sends small calls at a fixed rate, from a process for each kind of call."""

import contextlib
import itertools
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import hotrows
from benchmarks.sharing import known_rows
from benchmarks.sharing.cases import connect

LOOKUP, PUT, SEARCH = "lookup of 64 ids", "put of 1 row", "search of 1 query"
# A caller waits for each reply. Its calls are at least as far apart as the target lets each one be
# delayed, or they would queue up in the caller even though the server meets the target.
GPU_CALLS_PER_SECOND = {LOOKUP: 500, PUT: 200, SEARCH: 100}
CPU_CALLS_PER_SECOND = 50
TABLES = READ_TABLE, WRITTEN_TABLE = "small-reads", "small-writes"
ROWS, DIM = 10_000, 64
# Waking from a sleep can take as long as a GPU's target allows, so callers spin if cores are spare.
SPINS = len(os.sched_getaffinity(0)) >= 8


class Timings(NamedTuple):
    """`Timings` holds when each call was due, was sent and was answered, by `time.monotonic`."""

    due: np.ndarray
    sent: np.ndarray
    answered: np.ndarray

    def during(self, spans: Sequence[tuple[float, float]]) -> "Timings":
        """Return the calls that were due or unanswered at some time in one of the spans."""
        kept = np.any([(self.answered >= start) & (self.due <= end) for start, end in spans], 0)
        return Timings(*(times[kept] for times in self))

    @property
    def p99(self) -> float:
        return float(np.percentile(self.answered - self.due, 99))

    @property
    def longest(self) -> float:
        return float(np.max(self.answered - self.sent))


def create_tables(db: hotrows.Client) -> None:
    for name in TABLES:
        known_rows.create(db, name, ROWS, DIM)


def _checked_call(db: hotrows.Client, kind: str) -> Callable[[int], object]:
    """Check one call of this kind, and return a function that makes the call with a number."""
    table = db.table(WRITTEN_TABLE if kind == PUT else READ_TABLE)
    ids = known_rows.random_bags(ROWS, 256, 64)
    rows = known_rows.rows_of(ids[:, :1], DIM)
    calls: dict[str, Callable[[int], Any]] = {
        LOOKUP: lambda number: table[ids[number % len(ids)]],
        PUT: lambda number: table.put([number % ROWS], rows[number % len(rows)]),
        SEARCH: lambda number: table.search(rows[number % len(rows)]),
    }
    result = calls[kind](0)
    if kind == LOOKUP:
        assert np.array_equal(result, known_rows.rows_of(ids[0], DIM))
    elif kind == PUT:
        assert np.array_equal(table[[0]], rows[0])
    else:
        assert result.scores[0, 0] == (known_rows.pattern(DIM) @ rows[0, 0]).max()
    return calls[kind]


def pace(call: Callable[[int], object], rate: float, parent: Connection) -> Timings:
    """Make every call that is due before the end time, which the parent sends when it knows it."""
    start, end = time.monotonic(), math.inf
    times: list[tuple[float, float, float]] = []
    for number in itertools.count():
        due = start + number / rate
        if parent.poll():
            end = parent.recv()
        if due > end and times:
            break
        while (sent := time.monotonic()) < due:
            if not SPINS:
                time.sleep(due - sent)
        call(number)
        times.append((due, sent, time.monotonic()))
    return Timings(*np.array(times).T)


def _run_caller(address: str, device: str, kind: str, parent: Connection) -> None:
    with connect(address, device) as db:
        call = _checked_call(db, kind)
        rate = CPU_CALLS_PER_SECOND if device == "cpu" else GPU_CALLS_PER_SECOND[kind]
        while parent.recv():
            for number in range(10):  # This warms up a caller that has been idle.
                call(number)
            parent.send("started")
            parent.send(pace(call, rate, parent))


class SmallCallers:
    """`SmallCallers` runs the callers' processes, which are idle until they are asked to send.

    A caller that fails prints its error and exits, which raises `EOFError` or `OSError` here.
    """

    def __init__(self, address: str, device: str, stack: contextlib.ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes: dict[str, Connection] = {}
        for kind in (LOOKUP, PUT, SEARCH):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_run_caller, args=(address, device, kind, theirs))
                process.start()
            self._pipes[kind] = stack.enter_context(ours)
            stack.callback(process.join)
            stack.callback(process.kill)

    @contextlib.contextmanager
    def sending(self, kinds: Sequence[str]) -> Iterator[dict[str, Timings]]:
        """Send calls during the block. The dictionary has their timings once the block ends."""
        pipes = [self._pipes[kind] for kind in kinds]
        for pipe in pipes:
            pipe.send(True)
        for pipe in pipes:
            pipe.recv()
        timings: dict[str, Timings] = {}
        yield timings
        for pipe in pipes:
            pipe.send(time.monotonic())
        timings.update(zip(kinds, (pipe.recv() for pipe in pipes), strict=True))
