"""This module measures the disk's own speed, as the baseline of the storage benchmarks."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import Figure

CHUNK_BYTES = 16 << 20
# On a fast host a log outgrows its table, and an automatic snapshot would then replace it.
NO_AUTOMATIC_SNAPSHOTS = "--snapshot-log-mib", str(1 << 20)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def write_sequentially(path: Path, size: int) -> None:
    chunk = memoryview(os.urandom(CHUNK_BYTES))
    with open(path, "wb", buffering=0) as file:
        for at in range(0, size, CHUNK_BYTES):
            file.write(chunk[: size - at])
        os.fsync(file.fileno())


def read_sequentially(path: Path) -> None:
    chunk = bytearray(CHUNK_BYTES)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def drop_from_page_cache(*paths: Path) -> None:
    """Drop files from the page cache, as a reboot would."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed_figure(work: str, ours: float, peer: str, seconds: float) -> Figure:
    share = seconds / ours
    result = f"{share:.0%} of the speed"
    return Figure(work, f"{ours:.2f} s", f"{peer} {seconds:.2f} s", result, "70%", share >= 0.7)
