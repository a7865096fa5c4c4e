"""This benchmark measures the throughput that one server loses to its metrics.

Up to 48 callers keep the server under constant load, while its timing of requests and its reading
of NVML are turned off and on every 0.1 s, 250 times. The metrics are scraped once for each second
that they are on. The engine's own counters, which are plain additions, stay on. The figure after ±
is the standard error.
"""

import re
import signal
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hotrows
from benchmarks.measure import Figure
from benchmarks.serving import load
from examples.local_server import LocalServer

# Turns are short and the load is continuous, because throughput drifts by more than metrics cost.
PAIRS, TURN, WARM_UP = 250, 0.1, 2.0


def scrape(url: str) -> None:
    with urllib.request.urlopen(url, timeout=30) as reply:
        assert b"hotrows_send_seconds" in reply.read()


def run(device: str) -> Iterator[Figure]:
    command = [sys.executable, "-m", "benchmarks.serving.unmetered_server"]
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
        for turn in range(2 * PAIRS + 1):  # Metrics are off in the even turns.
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
