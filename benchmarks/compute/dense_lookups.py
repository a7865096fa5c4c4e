"""This benchmark measures how a matmul on another thread affects the latency of lookups.

It runs in process, with ids on the host and a table of a million rows. It times 20,000 lookups
alone, and 20,000 while a Python thread calls `matmul` without a pause.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

import hotrows
import hotrows_server
from benchmarks.measure import Figure, latencies, micros
from hotrows_server import dense

ROWS, IDS, SIDE = 1_000_000, 64, 1024
LOOKUPS, ROUNDS = 4000, 5


def beside(table: hotrows.Table, name: str, work: Callable[[], object]) -> Figure:
    quiet, busy, products, seconds = [], [], 0, 0.0

    def keep_running(stop: threading.Event) -> None:
        nonlocal products
        while not stop.is_set():
            work()
            products += 1

    for _ in range(ROUNDS):
        quiet += latencies(table, ROWS, lookups=LOOKUPS, ids=IDS)
        thread = threading.Thread(target=keep_running, args=(stop := threading.Event(),))
        began = time.perf_counter()
        thread.start()
        busy += latencies(table, ROWS, lookups=LOOKUPS, ids=IDS)
        stop.set()
        thread.join()
        dense.synchronize()
        seconds += time.perf_counter() - began
    before, during = (float(np.percentile(times, 99)) for times in (quiet, busy))
    return Figure(
        f"p99 of a lookup of {IDS} ids, beside {name}",
        f"{micros(during)} ({products / seconds:,.0f} products a second)",
        f"alone {micros(before)}",
        f"+{micros(during - before)}",
        "+200 µs",
        during - before < 200,
    )


def run(device: str) -> Iterator[Figure]:
    values = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    with hotrows_server.open(device=device) as db:
        table = db.create_table("t", dim=64, num_rows=ROWS, init=hotrows.Normal(std=1))
        for dtype in ("float32", "float16"):
            a = dense.array(values, dtype, device=device)
            exact = a.numpy().astype(np.float32)
            np.testing.assert_allclose((a @ a).numpy(), exact @ exact, rtol=1e-3, atol=1e-2)
            yield beside(
                table, f"a {SIDE:,}-square {dtype} matmul", functools.partial(dense.matmul, a, a)
            )
