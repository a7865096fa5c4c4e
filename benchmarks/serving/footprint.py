"""This benchmark measures a server's memory with a large table and under load, and its idle CPU.

Memory is the server's resident memory plus all memory in use on its GPU. The mixed requests are
lookups, pools, updates, puts and invalid lookups, and 10,000 of them warm the server up first.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import hotrows
from benchmarks.measure import Figure
from examples.local_server import LocalServer

ROWS, DIM = 3_906_250, 64  # 1 GB
CLIENTS = min(8, os.cpu_count() or 1)
MB = 1e6


def send(table: hotrows.Table, requests: int) -> None:
    """Send a mix of reads, writes and invalid requests."""
    rng = np.random.default_rng(requests)
    for _ in range(-(-requests // 5)):
        ids = rng.integers(ROWS, size=(rng.integers(1, 32), 4))
        rows = table[ids]
        assert table.pool(ids).rows.shape == (len(ids), DIM)
        table.update(ids, np.ones_like(rows))
        table.put(ids, rows)
        try:
            table[ids + ROWS]
        except hotrows.InvalidRequest:
            continue
        raise AssertionError("ids out of range were read")


def run(device: str) -> Iterator[Figure]:
    with (
        LocalServer("--device", device) as server,
        hotrows.connect(server.address, timeout=120) as db,
        ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as clients,
    ):
        process = psutil.Process(server.process.pid)

        def used() -> int:
            """Return the server's resident memory plus all memory in use on its GPU."""
            status = db._status()
            on_gpu = 0 if device == "cpu" else status.memory_total_bytes - status.memory_free_bytes
            return int(process.memory_info().rss) + on_gpu

        def load(requests: int) -> int:
            list(clients.map(send, [table] * CLIENTS, [-(-requests // CLIENTS)] * CLIENTS))
            return used()

        before = used()
        table = db.create_table("t", dim=DIM, num_rows=ROWS, init=hotrows.Normal(0.1))
        taken, rows = used() - before, table.info().row_bytes
        yield Figure(
            "memory of a 1 GB table",
            f"{taken / MB:,.1f} MB",
            f"its rows {rows / MB:,.0f} MB",
            f"{taken / rows:.3f}x",
            "1.02x",
            taken <= 1.02 * rows,
        )

        warm = load(10_000)
        grown = load(100_000) - warm
        yield Figure(
            "memory over 100,000 mixed requests",
            f"{(warm + grown) / MB:,.1f} MB",
            f"before them {warm / MB:,.1f} MB",
            f"{grown / MB:+.1f} MB",
            "+5 MB",
            grown <= 5 * MB,
        )

        process.cpu_percent()
        time.sleep(5)
        idle = process.cpu_percent()
        yield Figure(
            "idle, with a client connected", "", "", f"{idle:.1f}% of a core", "2%", idle < 2
        )
