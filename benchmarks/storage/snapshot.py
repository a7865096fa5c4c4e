"""This benchmark times a snapshot and a restart against writing and reading as many bytes.

Three rounds alternate with the peer, which writes 16 MiB at a time and syncs, or reads 16 MiB at a
time. Files are first dropped from the page cache. A restart lasts from starting the process until
it is ready. During a snapshot, one thread puts a row and another reads a row every 2 ms. The
slowest write is compared with one copy of the table into pinned memory that has been used before.

A restart is bound by the disk. Read-ahead begins after Python's first imports (0.25 s), and runs
while the GPU opens. With 4 GB already in the page cache, a restart still takes 1.2 s, so it would
not keep up with a much faster disk. Neither direct I/O nor more read-ahead threads made it faster.
"""

import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hotrows
import hotrows_server
from benchmarks.measure import Figure
from benchmarks.storage.disk import (
    drop_from_page_cache,
    read_sequentially,
    speed_figure,
    timed,
    write_sequentially,
)
from examples.local_server import LocalServer

ROWS, DIM, ROUNDS = 16_000_000, 64, 3
KEY_MULTIPLIER = 0x9E3779B1  # Multiplying by this turns consecutive ids into sparse keys.


def copy_seconds(device: str, size: int) -> float:
    """Return the time of one copy to the host, into pinned memory that has been used before."""
    if device == "cpu":
        source, to = np.ones(size, np.uint8), np.ones(size, np.uint8)
        return min(timed(lambda: np.copyto(to, source)) for _ in range(3))
    import cupy
    import cupyx

    source, to = cupy.ones(size, np.uint8), cupyx.empty_pinned(size, np.uint8)
    return min(timed(lambda: source.get(out=to)) for _ in range(3))


def slowest(call: Callable[[], object], stop: threading.Event) -> float:
    longest = 0.0
    while not stop.wait(0.002):
        longest = max(longest, timed(call))
    return longest


def snapshot(db: hotrows.Client) -> tuple[float, float, float]:
    """Return the seconds of a snapshot, and of the slowest write and read during it."""
    table, stop = db.table("t"), threading.Event()
    row = table[[0]]
    table.put([0], row)
    with ThreadPoolExecutor(2) as threads:
        calls = (lambda: table.put([0], row)), (lambda: table[[0]])
        write, read = (threads.submit(slowest, call, stop) for call in calls)
        seconds = timed(db.snapshot)
        stop.set()
    return seconds, write.result(), read.result()


def fill(folder: Path, device: str, keyed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Save a table in the folder, and return a sample of its keys with their rows."""
    keys = np.arange(ROWS) * (KEY_MULTIPLIER if keyed else 1)
    with hotrows_server.open(folder, device=device, durability="snapshots") as db:
        init = hotrows.Uniform(-1, 1)
        table = db.create_table("t", dim=DIM, num_rows=None if keyed else ROWS, init=init)
        # A zero gradient adds the keys with their initial rows.
        for part in np.array_split(keys, 32) if keyed else ():
            table.update(part, np.zeros((len(part), DIM), np.float32))
        table.put([0], table[[0]])  # A table that has never been written to has no file.
        return keys[::9973], table[keys[::9973]]


def measure(device: str, keyed: bool) -> dict[str, float]:
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        data, plain = Path(folder, "data"), Path(folder, "plain")
        keys, rows = fill(data, device, keyed)
        size = sum(path.stat().st_size for path in data.glob("*.safetensors"))
        for _ in range(ROUNDS):
            drop_from_page_cache(*data.iterdir())
            began = time.perf_counter()
            with (
                LocalServer("--device", device, "--data", str(data)) as server,
                hotrows.connect(server.address, timeout=120) as db,
            ):
                times["restart"].append(time.perf_counter() - began)
                assert np.array_equal(db.table("t")[keys], rows)
                for name, seconds in zip(("snapshot", "put", "lookup"), snapshot(db), strict=True):
                    times[name].append(seconds)
                server.process.kill()
            times["writing"].append(timed(lambda: write_sequentially(plain, size)))
            drop_from_page_cache(plain)
            times["reading"].append(timed(lambda: read_sequentially(plain)))
            plain.unlink()
    return {name: statistics.median(each) for name, each in times.items()} | {
        "size": size,
        "copy": copy_seconds(device, size),
    }


def run(device: str) -> Iterator[Figure]:
    for kind in ("dense", "keyed"):
        took = measure(device, kind == "keyed")
        work = f"snapshot of a {kind} table, {took['size'] / 1e9:.1f} GB"
        yield speed_figure(work, took["snapshot"], "writing", took["writing"])
        yield Figure(
            "the slowest write meanwhile",
            f"{took['put'] * 1e3:,.0f} ms",
            f"the copy {took['copy'] * 1e3:,.0f} ms",
            f"{took['put'] / took['copy']:.2f}x the time",
            "2x",
            took["put"] <= 2 * took["copy"],
        )
        yield Figure("the slowest read", f"{took['lookup'] * 1e3:,.0f} ms", "", "", "", True)
        yield speed_figure(
            "restart, from a new process", took["restart"], "reading", took["reading"]
        )
