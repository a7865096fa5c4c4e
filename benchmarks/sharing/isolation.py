"""This benchmark times small calls beside heavy requests to another table, and those requests.

The server has its default settings, and a data directory only for the snapshot. Each heavy request
is checked, and then repeated beside the small calls for at least 1.5 s. It is repeated alone for at
least 0.6 s both before and after that, and the faster period counts, because cold memory can slow
the first. Its times are medians. Each heavy client is a thread of the benchmark's own process, with
its own connection.

Each kind of small call has its own process, which sends 500 lookups, 200 puts or 100 searches a
second. A call is timed from when it was due, so a stall counts for every call that it delays. The
longest call is timed from when it was sent. Only calls that overlap a heavy request count. The
small calls are timed alone in the same way, for 2 s on each server. On the CPU, each kind is sent
50 times a second, and all of these periods are four times as long.

A virtual machine that returns free pages to its host adds noise to the cases that take and free
gigabytes. On one with two cores, a program that only did that stalled an unrelated process for
23 ms about every two seconds, and took from 52 ms to over 2 s to fill a gigabyte.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import hotrows
from benchmarks.measure import Figure
from benchmarks.sharing import cases, small_calls
from benchmarks.sharing import heavy_requests as heavy
from benchmarks.sharing.cases import millis
from benchmarks.sharing.small_calls import LOOKUP, PUT, SEARCH, SmallCallers, Timings

HEAVY_ALONE_SECONDS, SMALL_ALONE_SECONDS, TOGETHER_SECONDS = 0.6, 2.0, 1.5
CPU_TIME_FACTOR = 4
Span = tuple[float, float]


class Case(NamedTuple):
    """A `Case` is one heavy request, with the small calls that are timed beside it."""

    prepare: Callable[[hotrows.Client], heavy.HeavyRequest]
    clients: int = 1
    kinds: tuple[str, ...] = (LOOKUP, PUT)
    options: tuple[str, ...] = ()


def all_cases(device: str, folder: Path) -> dict[str, Case]:
    data = folder / "data"
    return {
        "bag": Case(lambda db: heavy.pool(db, bags=1, length=30_000_000, dim=64)),
        "host_bag": Case(
            lambda db: heavy.pool(db, bags=1, length=30_000_000, dim=64, placement="host")
        ),
        "absent_keys": Case(heavy.pool_of_absent_keys),
        "wide_bag": Case(lambda db: heavy.pool(db, bags=1, length=20_000_000, dim=1024)),
        "four_clients": Case(
            lambda db: heavy.pool(db, bags=400, length=500, dim=4096, placement="host"),
            clients=4,
            kinds=(LOOKUP, PUT, SEARCH),
        ),
        "search": Case(lambda db: heavy.search(db, device, 4000)),
        "dense_op": Case(lambda db: heavy.dense_op(db, device)),
        "export": Case(lambda db: heavy.export(db, device, folder)),
        "load": Case(lambda db: heavy.load(db, device)),
        "create": Case(lambda db: heavy.create(db, 20_000_000, "device")),
        "host_create": Case(lambda db: heavy.create(db, 4_000_000, "host")),
        "growth": Case(heavy.growth),
        "snapshot": Case(
            lambda db: heavy.snapshot(db, device, data), options=("--data", str(data))
        ),
    }


class Setup(NamedTuple):
    """A `Setup` is a running server with its small callers, and their timings alone."""

    address: str
    db: hotrows.Client
    callers: SmallCallers
    alone: dict[str, Timings]


def start(device: str, options: tuple[str, ...], stack: contextlib.ExitStack) -> Setup:
    server, db = stack.enter_context(cases.serving(device, *options))
    small_calls.create_tables(db)
    callers = SmallCallers(server.address, device, stack)
    return Setup(server.address, db, callers, {})


def repeat(
    request: heavy.HeavyRequest, clients: list[hotrows.Client], seconds: float
) -> list[Span]:
    """Have each client repeat the request for this long, and return when each one ran."""
    end = time.monotonic() + seconds

    def send_all(client: hotrows.Client) -> list[Span]:
        spans: list[Span] = []
        while not spans or time.monotonic() < end:
            request.reset()
            began = time.monotonic()
            request.send(client)
            spans.append((began, time.monotonic()))
        return spans

    with ThreadPoolExecutor(len(clients)) as threads:
        return [span for spans in threads.map(send_all, clients) for span in spans]


def median_seconds(spans: list[Span]) -> float:
    return statistics.median(end - start for start, end in spans)


def small_call_figure(name: str, kind: str, beside: Timings, alone: Timings, device: str) -> Figure:
    allowed, extra = 0.02 if device == "cpu" else 0.001, beside.p99 - alone.p99
    return Figure(
        f"{name}: {kind} meanwhile",
        f"p99 {millis(beside.p99)}, longest {millis(beside.longest)}, of {len(beside.due):,}",
        f"alone p99 {millis(alone.p99)}, longest {millis(alone.longest)}",
        f"p99 {1e3 * extra:+,.2f} ms",
        "" if kind == SEARCH else f"+{1e3 * allowed:.0f} ms",
        kind == SEARCH or extra <= allowed,
    )


def measure(name: str, case: Case, setup: Setup, device: str) -> Iterator[Figure]:
    factor = CPU_TIME_FACTOR if device == "cpu" else 1
    if missing := [kind for kind in case.kinds if kind not in setup.alone]:
        with setup.callers.sending(case.kinds) as timings:
            time.sleep(factor * SMALL_ALONE_SECONDS)
        setup.alone.update({kind: timings[kind] for kind in missing})
    request = case.prepare(setup.db)
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(cases.connect(setup.address, device)) for _ in range(case.clients)
        ]
        request.reset()
        assert request.check(request.send(clients[0])), "the heavy request's result is wrong"
        before = repeat(request, clients, factor * HEAVY_ALONE_SECONDS)
        with setup.callers.sending(case.kinds) as timings:
            beside = repeat(request, clients, factor * TOGETHER_SECONDS)
        after = repeat(request, clients, factor * HEAVY_ALONE_SECONDS)
    ours, peer = median_seconds(beside), min(median_seconds(before), median_seconds(after))
    yield Figure(
        f"**{name}**: {request.work}",
        f"{millis(ours)}, of {len(beside):,}",
        f"alone {millis(peer)}",
        f"{ours / peer:.2f}x the time",
        "1.2x",
        ours <= 1.2 * peer,
    )
    for kind in case.kinds:
        yield small_call_figure(name, kind, timings[kind].during(beside), setup.alone[kind], device)
    setup.db.drop_table(heavy.TABLE)


def run(device: str) -> Iterator[Figure | str]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        reusable: dict[tuple[str, ...], Setup] = {}

        def run_case(name: str, case: Case) -> Iterator[Figure]:
            # Cases share a server to save time. A case that fails may leave it stuck, so the
            # server is put back only after a success.
            setup = reusable.pop(case.options, None)
            if setup is None:
                stack.close()
                reusable.clear()
                setup = start(device, case.options, stack)
            yield from measure(name, case, setup, device)
            reusable[case.options] = setup

        for name, case in all_cases(device, Path(folder)).items():
            if cases.is_selected(name):
                yield from cases.reporting_failure(name, run_case(name, case))
    yield from cases.partial_run_note()
