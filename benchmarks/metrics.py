"""Throughput with metrics, scraped every second, against the same process without them."""

import re
import signal
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hotrows
from benchmarks import load
from benchmarks.measure import Figure
from examples.local_server import LocalServer

# Short turns under one unbroken load, since throughput drifts by more than metrics cost.
PAIRS, TURN, WARM_UP = 250, 0.1, 2.0


def scrape(url: str) -> None:
    with urllib.request.urlopen(url, timeout=30) as reply:
        assert b"hotrows_send_seconds" in reply.read()


def run(device: str) -> Iterator[Figure]:
    command = [sys.executable, "-m", "benchmarks.unmetered_server"]
    with (
        LocalServer("--device", device, command=command) as server,
        load.processes() as pool,
        ThreadPoolExecutor(2) as threads,
    ):
        with hotrows.connect(server.address, timeout=60) as db:
            load.make_tables(db)
        seconds = 2 * (PAIRS * TURN + WARM_UP)
        work = threads.submit(
            load.measure_capacity, pool, load.Workload(server.address, 64), 4, seconds
        )
        began, scrapes = time.monotonic() + WARM_UP, []
        for turn in range(2 * PAIRS + 1):  # The even ones are without.
            time.sleep(max(0, began + turn * TURN - time.monotonic()))
            server.process.send_signal(signal.SIGUSR1)
            if turn % round(2 / TURN) == 1:
                scrapes.append(threads.submit(scrape, server.metrics_url))
        work.result()
        for each in scrapes:
            each.result()
        marks = np.array(re.findall(r"switched (\S+) (\S+)", server.log()), float)
    assert len(marks) == 2 * PAIRS + 1, "the server was too slow to take every signal"
    times, requests = np.diff(marks, axis=0).T
    without, metered = (requests / times).reshape(PAIRS, 2).T
    lost = 100 * (without - metered) / without.mean()
    yield Figure(
        "metrics, with lookups of 64 ids flat out",
        f"{metered.mean():,.0f} requests a second",
        f"without {without.mean():,.0f}",
        f"{lost.mean():.1f}% ± {lost.std() / PAIRS**0.5:.1f} fewer",
        "3%",
        lost.mean() < 3,
    )
