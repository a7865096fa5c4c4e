"""This module measures the rates of very large calls, and of many callers at once."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import hotrows
from benchmarks.interfaces import cases, rounds
from benchmarks.interfaces.cases import DIM, ROWS
from benchmarks.interfaces.setup import BLOCKING, Setup
from benchmarks.measure import Figure
from benchmarks.processes import synchronized_pool, wait_for_all

LARGE_BYTES = 32_000_000
CALLERS, IDS = 8, 1024
_ROUNDS, _TURN_SECONDS = 3, 0.25


def large_calls(setup: Setup, runner: asyncio.Runner) -> Iterator[Figure]:
    count = LARGE_BYTES // (4 * DIM)
    for kind, case in (("read", cases.lookup(count)), ("write", cases.put(count))):
        contenders = runner.run(rounds.checked_contenders(setup, case, [BLOCKING], set_count=2))
        del contenders[BLOCKING.engine]
        runner.run(rounds.medians(contenders, seconds=0))  # The client opens more lanes meanwhile.
        times = runner.run(rounds.medians(contenders, seconds=0.03))
        ours, bare = (LARGE_BYTES / times[name] / 1e3 for name in (BLOCKING.name, BLOCKING.socket))
        transport = setup.clients[BLOCKING.name].db.transport
        yield Figure(
            f"a {kind} of {LARGE_BYTES // 10**6} MB, by {transport}",
            f"{ours:.2f} GB/s",
            f"one bare socket {bare:.2f} GB/s",
            f"{ours / bare:.2f}x",
            "2x",
            ours >= 2 * bare and transport == "lane",
        )


def _read_and_write(address: str, seed: int) -> list[list[tuple[int, float]]]:
    """Read and update in turns, and return the calls and the seconds of each kind's turns."""
    sets = itertools.cycle(np.random.default_rng(seed).integers(ROWS, size=(64, IDS)))
    gradients = np.ones((IDS, DIM), np.float32)
    turns: list[list[tuple[int, float]]] = [[], []]
    with hotrows.connect(address) as db:
        db.wait_ready()
        table = db.table("trained")
        calls: Sequence[Callable[[Any], object]] = (
            table.lookup,
            functools.partial(table.update, grads=gradients),
        )
        for _, (call, results) in itertools.product(range(_ROUNDS), zip(calls, turns, strict=True)):
            wait_for_all()
            began, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - began) < _TURN_SECONDS:
                call(next(sets))
                count += 1
            results.append((count, seconds))
            assert db.transport == "lane", db.transport
    return turns


def many_callers(setup: Setup) -> Figure:
    address, table = setup.servers[BLOCKING.server].address, setup.clients[BLOCKING.name].trained
    steps = table.info().steps
    with synchronized_pool(CALLERS) as pool:
        turns = np.array(list(pool.map(_read_and_write, [address] * CALLERS, range(CALLERS))))
    # The axes of these two are the kind of call and the round.
    counts, seconds = turns[..., 0].sum(0), turns[..., 1].max(0)
    assert table.info().steps - steps == counts[1].sum(), "updates were lost or applied twice"
    read, written = np.median(IDS * counts / seconds, axis=1) / 1e6
    return Figure(
        f"{CALLERS} writers of {IDS:,} ids",
        f"{written:.1f}M rows a second",
        f"{CALLERS} readers {read:.1f}M",
        f"{written / read:.0%}",
        "60%",
        written >= 0.6 * read,
    )
