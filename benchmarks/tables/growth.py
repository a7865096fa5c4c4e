"""This benchmark grows a keyed table from empty to 50M keys while another thread reads it.

It puts integer keys from host arrays, in process. The reader looks up 64 keys without a pause.

On the CPU backend, most writes take about the same time, and the excess is in the writes that
allocate memory. Linux's clearing of fresh pages is a quarter of the profile. On 16
cores, a key takes 1.1 times as long on the way to 50M keys as on the way to 5M.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hotrows_server
from benchmarks.measure import Figure
from hotrows._common.settings import Placement

KEYS, KEYS_PER_WRITE, DIM = 50_000_000, 100_000, 32


def grow(device: str, placement: Placement) -> Iterator[Figure]:
    # An odd multiplier keeps the keys distinct modulo 2^64.
    keys = (np.arange(KEYS, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).reshape(
        -1, KEYS_PER_WRITE
    )
    rows, done = np.ones((KEYS_PER_WRITE, DIM), np.float32), threading.Event()
    with hotrows_server.open(device=device) as db, ThreadPoolExecutor(1) as threads:
        table = db.create_table("t", dim=DIM, placement=placement)

        def read() -> tuple[int, float]:
            count, longest = 0, 0.0
            while not done.is_set():
                began = time.perf_counter()
                result = table.lookup(keys[0, :64])
                count, longest = count + 1, max(longest, time.perf_counter() - began)
                assert (result.rows == (result.version != 0)).all()
            return count, longest

        reader, ends = threads.submit(read), []
        began = time.perf_counter()
        try:
            for part in keys:
                table.put(part, rows)
                ends.append(time.perf_counter() - began)
        finally:
            done.set()
        reads, longest = reader.result()
        assert len(table) == KEYS and (table[keys[:, 0]] == 1).all()

    tenth, whole = ends[len(ends) // 10 - 1], ends[-1]
    yield Figure(
        f"grow to 50M keys on the {placement}, dim 32, 100,000 a write",
        f"{whole:.2f} s",
        f"to 5M {tenth:.2f} s",
        f"{whole / tenth / 10:.2f}x the time a key",
        "1.5x",
        whole <= 15 * tenth,
    )
    yield Figure(
        "the slowest read meanwhile",
        f"{1e3 * longest:.1f} ms",
        f"of {reads:,} reads",
        "",
        "50 ms",
        longest <= 0.05,
    )


def run(device: str) -> Iterator[Figure]:
    yield from grow(device, "device")
    if device != "cpu":
        yield from grow(device, "host")
