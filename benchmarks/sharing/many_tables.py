"""This benchmark creates 4,096 tables in a data directory, and times the calls that list them all.

The tables are keyed and empty, and are created one after another. The first and the last creates
are the medians of 100 each. `hotrows status` is timed from the start of its process. It and the
scrape are medians of three. The snapshot follows a put to one table.
"""

import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator

import numpy as np

import hotrows
from benchmarks.measure import Figure
from benchmarks.sharing import cases
from benchmarks.sharing.cases import millis
from benchmarks.storage.disk import timed
from examples.local_server import HOTROWS

TABLES, SAMPLE = 4096, 100


def create_all(db: hotrows.Client, names: list[str], seconds: float) -> Iterator[Figure]:
    times: list[float] = []
    for name in names:
        began = time.perf_counter()
        db.create_table(name, dim=64)
        times.append(time.perf_counter() - began)
        if sum(times) > seconds:
            raise TimeoutError(f"only {len(times):,} tables were created in {seconds} s")
    assert sorted(db.tables()) == names
    first, last = statistics.median(times[:SAMPLE]), statistics.median(times[-SAMPLE:])
    yield Figure(
        f"the last of {len(names):,} creates",
        f"{millis(last)}, all {sum(times):.1f} s",
        f"the first {millis(first)}",
        f"{last / first:.2f}x the time",
        "2x",
        last <= 2 * first,
    )


def listing(work: str, fetch: Callable[[], bytes], name: str, target: float) -> Iterator[Figure]:
    text = fetch()
    assert name.encode() in text, f"{work} does not show {name}"
    seconds = statistics.median(timed(fetch) for _ in range(3))
    size = f"{len(text) / 1e6:.2f} MB of text"
    yield Figure(work, millis(seconds), "", size, f"{target:g} s", seconds <= target)


def snapshot(db: hotrows.Client, name: str, timeout: float) -> Iterator[Figure]:
    db.table(name).put([0], np.ones((1, 64)))
    seconds = timed(lambda: db.snapshot(timeout=timeout))
    yield Figure("a snapshot after a put to one table", millis(seconds), "", "", "", True)


def measure(device: str) -> Iterator[Figure]:
    names = [f"table-{number:04}" for number in range(cases.scaled(TABLES))]
    timeout = cases.timeout_on(device)
    with (
        tempfile.TemporaryDirectory() as folder,
        cases.serving(device, "--data", folder) as (server, db),
    ):

        def status() -> bytes:
            options = "--server", server.address, "--timeout", str(timeout)
            return subprocess.check_output([*HOTROWS, "status", *options], timeout=timeout)

        def scrape() -> bytes:
            with urllib.request.urlopen(server.metrics_url, timeout=timeout) as reply:
                return bytes(reply.read())

        yield from create_all(db, names, 4 * timeout)
        for work, fetch, target in (("`hotrows status`", status, 1), ("a scrape", scrape, 0.5)):
            yield from cases.reporting_failure(work, listing(work, fetch, names[-1], target))
        yield from snapshot(db, names[0], timeout)


def run(device: str) -> Iterator[Figure]:
    yield from cases.reporting_failure("many tables", measure(device))
