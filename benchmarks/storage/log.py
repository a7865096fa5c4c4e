"""This benchmark measures the rate of updates in each durability mode, and recovery from the log.

Sixteen processes each send an SGD update by lane and wait for its reply, for three turns of 2 s in
each mode. The disk's rate is that of appending all sixteen writers' bytes and syncing, with no
other work. `sync` has to meet only one of its two targets. Recovery is timed by the server itself,
three times, and alternates with a plain read of the log. The log is out of the page cache unless
the row says otherwise.

After a kill under `async`, a second or more of writes at full rate can still be in the page cache.
Recovery writes them again and syncs them, so it can take longer than after a reboot.
"""

import contextlib
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import hotrows
from benchmarks.measure import Figure
from benchmarks.storage.disk import (
    NO_AUTOMATIC_SNAPSHOTS,
    drop_from_page_cache,
    read_sequentially,
    speed_figure,
    timed,
)
from examples.local_server import LocalServer

ROWS, DIM, IDS, WRITERS = 10_000_000, 64, 1024, 16
SECONDS, ROUNDS = 2.0, 3
UPDATE_BYTES = IDS * (8 + 4 * DIM)


def write(address: str, start: float) -> tuple[int, int]:
    """Return how many updates were acknowledged in the timed interval, and how many in all."""
    rng = np.random.default_rng(os.getpid())
    ids, grads = rng.integers(ROWS, size=(64, IDS)), rng.normal(size=(IDS, DIM)).astype(np.float32)
    in_time = count = 0
    with hotrows.connect(address, timeout=60) as db:
        table = db.table("t")
        time.sleep(max(0.0, start - 0.2 - time.monotonic()))
        while time.monotonic() < start + SECONDS:
            table.update(ids[count % len(ids)], grads)
            count += 1
            in_time += start <= time.monotonic() < start + SECONDS
        assert db.transport == "lane", db.transport
    return in_time, count


def update_rate(writers: ProcessPoolExecutor, address: str) -> float:
    with hotrows.connect(address) as db:
        before, start = db.table("t").info().steps, time.monotonic() + 0.6
        counts = list(writers.map(write, [address] * WRITERS, [start] * WRITERS))
        assert db.table("t").info().steps - before == sum(count for _, count in counts)
    return sum(in_time for in_time, _ in counts) / SECONDS


def disk_rate(folder: str) -> float:
    """Return the updates a second that the disk allows if one sync covers every writer's update."""
    group, count = os.urandom(WRITERS * UPDATE_BYTES), 0
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.monotonic()
        while time.monotonic() < began + SECONDS:
            file.write(group)
            os.fdatasync(file.fileno())
            count += WRITERS
        return count / (time.monotonic() - began)


def replay(device: str, writers: ProcessPoolExecutor, data: Path, mode: str) -> Iterator[Figure]:
    options = "--device", device, "--data", str(data), "--durability", mode, *NO_AUTOMATIC_SNAPSHOTS
    with LocalServer(*options) as server, hotrows.connect(server.address, timeout=120) as db:
        table = db.create_table("t", dim=DIM, num_rows=ROWS)
        update_rate(writers, server.address)
        ids = np.arange(0, ROWS, 97)
        rows = table[ids]
        server.process.kill()

    def recover() -> float:
        with LocalServer(*options) as server, hotrows.connect(server.address, timeout=120) as db:
            assert rows.any() and np.array_equal(db.table("t")[ids], rows)
            server.process.kill()
            return float(re.findall(r"recovered .* in (\S+) seconds", server.log())[0])

    (log,) = data.glob("*.log")
    os.sync()

    def turn() -> tuple[float, float, float]:
        drop_from_page_cache(log)
        reading = timed(lambda: read_sequentially(log))
        drop_from_page_cache(log)
        # The first recovery reads the log from the disk, and the second finds it in the page cache.
        return reading, recover(), recover()

    reading, cold, warm = map(statistics.median, zip(*(turn() for _ in range(ROUNDS)), strict=True))
    work = f"recovery after a kill under `{mode}`, from a log of {log.stat().st_size / 1e9:.1f} GB"
    yield speed_figure(work, cold, "reading", reading)
    yield Figure("with that log in the page cache", f"{warm:.2f} s", "", "", "", True)


def run(device: str) -> Iterator[Figure]:
    rates: dict[str, list[float]] = {"snapshots": [], "sync": [], "async": [], "disk": []}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        spawn = multiprocessing.get_context("spawn")
        writers = stack.enter_context(ProcessPoolExecutor(WRITERS, spawn))
        list(writers.map(time.sleep, [1.0] * WRITERS))  # This starts every process.
        addresses = {}
        for mode in ("snapshots", "sync", "async"):
            options = "--data", f"{folder}/{mode}", "--durability", mode
            server = stack.enter_context(LocalServer("--device", device, *options))
            stack.callback(server.process.kill)  # A kill skips the slow final snapshot.
            addresses[mode] = server.address
            with hotrows.connect(server.address, timeout=120) as db:
                db.create_table("t", dim=DIM, num_rows=ROWS)
        for _ in range(ROUNDS):
            for mode, address in addresses.items():
                rates[mode].append(update_rate(writers, address))
                # Without this snapshot, an automatic one would start during another mode's turn.
                if mode != "snapshots":
                    with hotrows.connect(address) as db:
                        db.snapshot()
            rates["disk"].append(disk_rate(folder))
        replays: list[Figure] = []
        for mode in ("sync", "async"):
            replays += replay(device, writers, Path(folder, f"{mode}2"), mode)
    free, synced, lazy, disk = (statistics.median(each) for each in rates.values())
    yield Figure(
        f"`sync`: {WRITERS} writers of {IDS:,} ids by lane",
        f"{synced:,.0f} a second",
        f"`snapshots` {free:,.0f}; the disk {disk:,.0f}",
        f"{synced / free:.0%} of `snapshots`, {synced / disk:.0%} of the disk",
        "50%, or 80%",
        synced >= 0.5 * free or synced >= 0.8 * disk,
    )
    share = f"{lazy / free:.0%}"
    yield Figure("`async`", f"{lazy:,.0f} a second", f"`snapshots` {free:,.0f}", share, "", True)
    yield from replays
