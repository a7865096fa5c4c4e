"""This module checks a call through several interfaces, and then times them in short rounds."""

import asyncio
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.interfaces.cases import SETS, Case, Handles, arrays_in, checked_call, resolved
from benchmarks.interfaces.setup import SYNC, Interface, Setup

ROUNDS, TURN_SECONDS = 5, 0.01
_WARM_UP_SECONDS = 0.002
# A server's threads spin for about 2 ms after a request, and would slow the next contender.
_PAUSE_SECONDS = 0.003


class Contender(NamedTuple):
    """A `Contender` is a function to time, with an endless supply of arguments."""

    send: Callable[..., Any]
    arguments: Iterator[tuple[Any, ...]]
    prepare: Callable[..., Any] | None = None


async def _repeat(contender: Contender, seconds: float) -> list[float]:
    """Call at least once, and return the microseconds of each call."""
    send, supply, prepare = contender
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        arguments = next(supply)
        if prepare:
            await resolved(prepare(*arguments))
        began = time.perf_counter()
        result = send(*arguments)
        ended = time.perf_counter()
        if asyncio.iscoroutine(result):
            await result
            ended = time.perf_counter()
        times.append(1e6 * (ended - began))
    return times


async def medians(
    contenders: Mapping[str, Contender], seconds: float = TURN_SECONDS
) -> dict[str, float]:
    """Return each contender's median microseconds. They alternate, so drift affects them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(ROUNDS), contenders.items()):
        await asyncio.sleep(_PAUSE_SECONDS)
        await _repeat(contender, _WARM_UP_SECONDS)
        times[name] += await _repeat(contender, seconds)
    return {name: statistics.median(each) for name, each in times.items()}


def contender_of(case: Case, handles: Handles, sets: list[tuple[Any, ...]]) -> Contender:
    prepare = case.prepare and functools.partial(case.prepare, handles)
    return Contender(functools.partial(case.send, handles), itertools.cycle(sets), prepare)


def _size(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value))


async def checked_contenders(
    setup: Setup, case: Case, interfaces: list[Interface], set_count: int = SETS
) -> dict[str, Contender]:
    """Check the case through each interface, and return the interfaces and their baselines."""
    sets, contenders = case.argument_sets(set_count), {}
    for interface in interfaces:
        results = []
        for name in (interface.engine, interface.name):
            # A write needs new values each time, or a put that did nothing would pass.
            arguments = case.draw() if case.write else sets[0]
            results.append(await checked_call(case, setup.clients[name], arguments))
            contenders[name] = contender_of(case, setup.clients[name], sets)
        if case.write is None:
            for expected, actual in zip(*map(arrays_in, results), strict=True):
                assert expected.any(), f"{case.name} returns only zeros"
                message = f"{case.name} is wrong through {interface.name}"
                np.testing.assert_allclose(actual, expected, 1e-6, 1e-6, err_msg=message)
        logged = case.write and interface.server == "log"
        for name in {interface.socket, *([SYNC] if logged else [])} - contenders.keys():
            move = setup.bare[name](_size(sets[0]), _size(results[0]))
            contenders[name] = Contender(move, itertools.repeat(()))
    return contenders
