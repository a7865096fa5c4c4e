"""This module times calls in one process or in many at once. Each caller waits for its reply."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import uvloop
from numpy.typing import NDArray

from benchmarks.peers import clients
from benchmarks.peers.clients import Contender
from benchmarks.peers.rows import Ids, id_sets
from benchmarks.processes import wait_for_all

MAX_PROCESSES = 8
_WARM_UP = 8  # The replies to these untimed calls are checked, and so is the last timed reply.


class Timings(NamedTuple):
    """`Timings` holds the latency of each call, and the seconds that the calls took together."""

    micros: NDArray[np.float64]
    seconds: float

    @property
    def p50(self) -> float:
        return float(np.median(self.micros))

    @property
    def p99(self) -> float:
        return float(np.percentile(self.micros, 99))

    @property
    def rate(self) -> float:
        return len(self.micros) / self.seconds


def merge_timings(parts: list[Timings], at_once: bool = False) -> Timings:
    seconds = [part.seconds for part in parts]
    micros = np.concatenate([part.micros for part in parts])
    return Timings(micros, max(seconds) if at_once else sum(seconds))


def timed(
    call: Callable[[Any], Any], inputs: list[Any], seconds: float
) -> tuple[Timings, Any, Any]:
    """Repeat a call for `seconds`, and return its timings, its last input and that result."""
    times: list[float] = []
    began = before = time.perf_counter()
    while before < began + seconds or len(times) < 3:
        result = call(given := inputs[len(times) % len(inputs)])
        times.append((now := time.perf_counter()) - before)
        before = now
    return Timings(1e6 * np.array(times), before - began), given, result


def interleave(ways: Mapping[str, Callable[[], Timings]], rounds: int) -> dict[str, Timings]:
    """Run the measurements in alternation, so that drift affects them equally."""
    turns = [{name: way() for name, way in ways.items()} for _ in range(rounds)]
    return {name: merge_timings([turn[name] for turn in turns]) for name in ways}


def lookups(
    contender: Contender, sets: list[Ids], seconds: float, ready: Callable[[], object] = bool
) -> Timings:
    with clients.blocking_client(contender) as fetch:
        for ids in sets[-_WARM_UP:]:
            contender.check(ids, fetch(ids))
        ready()
        result, ids, rows = timed(fetch, sets, seconds)
        contender.check(ids, rows)
    return result


async def _async_lookups(contender: Contender, sets: list[Ids], seconds: float) -> Timings:
    times: list[float] = []

    async def caller(fetch: Any) -> None:
        while True:
            before = time.perf_counter()
            rows = await fetch(ids := sets[len(times) % len(sets)])
            times.append((now := time.perf_counter()) - before)
            if now > began + seconds:
                break
        ended.append(time.perf_counter())
        last.append((ids, rows))

    async with contextlib.AsyncExitStack() as stack:
        fetches = [
            await stack.enter_async_context(clients.async_client(contender))
            for _ in range(contender.callers or 1)
        ]
        for fetch in fetches:
            for ids in sets[-_WARM_UP:]:
                contender.check(ids, await fetch(ids))
        wait_for_all()
        ended: list[float] = []
        last: list[tuple[Ids, Any]] = []
        began = time.perf_counter()
        await asyncio.gather(*map(caller, fetches))
    for ids, rows in last:
        contender.check(ids, rows)
    return Timings(1e6 * np.array(times), max(ended) - began)


def _run_client(job: tuple[Contender, int, int, float] | None, index: int) -> Timings | None:
    if job is None:
        wait_for_all()
        return None
    contender, rows, count, seconds = job
    sets = id_sets(rows, count)
    sets = sets[(first := index * len(sets) // MAX_PROCESSES) :] + sets[:first]
    if contender.callers is None:
        return lookups(contender, sets, seconds, wait_for_all)
    return uvloop.run(_async_lookups(contender, sets, seconds))


def concurrent_lookups(
    pool: ProcessPoolExecutor,
    busy: int,
    contender: Contender,
    rows: int,
    count: int,
    seconds: float,
) -> Timings:
    """Look up from `busy` processes at once."""
    jobs = [(contender, rows, count, seconds)] * busy + [None] * (MAX_PROCESSES - busy)
    parts = pool.map(_run_client, jobs, range(MAX_PROCESSES))
    return merge_timings([part for part in parts if part is not None], at_once=True)
