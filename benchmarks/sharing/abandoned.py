"""This benchmark times how long a pool or a search goes on after nobody wants its result.

Each request first runs to its end, and is checked. It is then abandoned after a third of that time,
or after a second if that is less. Either its deadline passes, or its caller's process is killed. A
put to the same table is sent shortly before. That put has to wait for the request, so its reply
shows when the request really ended.

Last, the server gets SIGTERM while it has four such requests and a waiting put. Its drain is cut
to 0.25 s, so that the requests outlast it. It has no data directory, and so takes no snapshot.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

import hotrows
from benchmarks.measure import Figure
from benchmarks.sharing import cases, known_rows
from benchmarks.sharing import heavy_requests as heavy
from benchmarks.sharing.cases import millis
from benchmarks.storage.disk import timed
from examples.local_server import LocalServer

POOLED_IDS, POOLED_DIM, QUERIES = 5_000_000, 4096, 12_000
DRAIN_SECONDS, DRAINED_REQUESTS = 0.25, 4
PUT_AT = 0.7  # The put is sent after this share of the time until the request is abandoned.


class LongCall(NamedTuple):
    """A `LongCall` is a pool or a search in a form that another process can be given."""

    method: str
    argument: np.ndarray

    def send(self, table: hotrows.Table, timeout: float | None = None) -> None:
        getattr(table, self.method)(self.argument, timeout=timeout)


class Setup(NamedTuple):
    """A `Setup` is a server that has the long call's table."""

    server: LocalServer
    device: str
    table: hotrows.Table
    call: LongCall
    whole_seconds: float

    @property
    def patience(self) -> float:
        """The seconds after which the call is abandoned."""
        return min(self.whole_seconds / 3, 1)


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def put_behind(setup: Setup, row: np.ndarray, began: float) -> float:
    """Put a row while the long call is running, and return the time of the reply."""
    sleep_until(began + PUT_AT * setup.patience)
    setup.table.put([0], row)
    return time.monotonic()


def ending_figure(work: str, setup: Setup, abandoned: float, ended: float) -> Figure:
    late = ended - abandoned
    # A put that got through early did not wait for the call, and so says nothing about its end.
    waited = late > -(1 - PUT_AT) * setup.patience / 2
    return Figure(
        work,
        f"ends {millis(late)} later" if waited else "the put did not wait for it",
        f"it had {millis(setup.whole_seconds - setup.patience)} to go",
        "",
        "100 ms",
        waited and late <= 0.1,
    )


def after_deadline(name: str, setup: Setup) -> Iterator[Figure]:
    row = setup.table[[0]]
    with ThreadPoolExecutor(1) as threads:
        began = time.monotonic()
        put = threads.submit(put_behind, setup, row, began)
        with contextlib.suppress(hotrows.Timeout):
            setup.call.send(setup.table, setup.patience)
        yield ending_figure(
            f"{name}: past its deadline", setup, began + setup.patience, put.result()
        )


def _run_caller(address: str, device: str, call: LongCall, parent: Connection) -> None:
    with cases.connect(address, device) as db:
        table = db.table(heavy.TABLE)
        parent.send(time.monotonic())
        call.send(table)


def after_kill(name: str, setup: Setup) -> Iterator[Figure]:
    row, context = setup.table[[0]], multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = setup.server.address, setup.device, setup.call, theirs
    caller = context.Process(target=_run_caller, args=arguments)
    with theirs:
        caller.start()
    with ours, ThreadPoolExecutor(1) as threads:
        try:
            began = ours.recv()
            put = threads.submit(put_behind, setup, row, began)
            sleep_until(began + setup.patience)
        finally:
            killed = time.monotonic()
            caller.kill()
            caller.join()
        yield ending_figure(f"{name}: its caller is killed", setup, killed, put.result())


def after_drain(name: str, setup: Setup) -> Iterator[Figure]:
    row, process = setup.table[[0]], setup.server.process
    # The calls fail when the server stops. Their timeout ends the SDK's retries, and is too far
    # off to help the server meet its target.
    timeout = setup.patience + DRAIN_SECONDS + 1.5
    with ThreadPoolExecutor(DRAINED_REQUESTS + 1) as threads:
        began = time.monotonic()
        calls = [
            threads.submit(setup.call.send, setup.table, timeout) for _ in range(DRAINED_REQUESTS)
        ]
        sleep_until(began + PUT_AT * setup.patience)
        threads.submit(setup.table.put, [0], row, timeout=timeout - PUT_AT * setup.patience)
        sleep_until(began + setup.patience)
        running = sum(not call.done() for call in calls)
        process.terminate()
        late = timed(lambda: process.wait(cases.timeout_on(setup.device))) - DRAIN_SECONDS
    yield Figure(
        f"{name}: the server's drain ends, with {running} of them unanswered",
        f"exits {millis(late)} later",
        f"one takes {millis(setup.whole_seconds)}",
        f"status {process.returncode}",
        "1 s",
        late <= 1 and process.returncode == 0 and running == DRAINED_REQUESTS,
    )


def measure(name: str, device: str) -> Iterator[Figure]:
    with cases.serving(device, "--drain-seconds", str(DRAIN_SECONDS)) as (server, db):
        if name == "pool":
            # A GPU would finish any pool of its own memory too soon.
            request = heavy.pool(db, bags=1, length=POOLED_IDS, dim=POOLED_DIM, placement="host")
            rows = len(db.table(heavy.TABLE))
            call = LongCall("pool", known_rows.random_bags(rows, 1, cases.scaled(POOLED_IDS)))
        else:
            request = heavy.search(db, device, QUERIES)
            call = LongCall("search", heavy.random_queries(QUERIES))
        began = time.monotonic()
        result = request.send(db)
        setup = Setup(server, device, db.table(heavy.TABLE), call, time.monotonic() - began)
        assert request.check(result), "the long request's result is wrong"
        yield Figure(f"**{name}**: {request.work}", millis(setup.whole_seconds), "", "", "", True)
        for ending in (after_deadline, after_kill, after_drain):
            yield from cases.reporting_failure(f"{name}: {ending.__name__}", ending(name, setup))


def run(device: str) -> Iterator[Figure | str]:
    for name in filter(cases.is_selected, ("pool", "search")):
        yield from cases.reporting_failure(name, measure(name, device))
    yield from cases.partial_run_note()
