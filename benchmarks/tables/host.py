"""This benchmark times pools of tables in host memory, with a GPU cache and without one.

Every table's cache holds a tenth of the table's bytes, and 200 calls warm it. A time is the mean of
30 whole calls, back to back, so it includes the cache's refills. Each call has fresh ids on the
GPU. "Criteo" is one read of 26 tables, with the Kaggle set's table sizes and MLPerf's bag sizes
(214 ids a sample). GPU memory is all that the tables and their reads add to an open engine.

Host tables are bound by the bus: 19 GB/s for rows in random order, and 44 GB/s in the order of
their addresses. A large read fetches its cache misses in address order, which gives nearly half of
the cache's gain on the single table. Criteo gains less (2.8x to 4.0x, depending on the host),
because a tenth of a tiny table holds almost nothing.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import use_device, zipf
from benchmarks.measure import Figure, criteo_shapes, micros

DIM, CALLS = 128, 30
INIT = hotrows.Uniform(-1, 1, seed=0)
GB = 1e9


class Measurement(NamedTuple):
    """A `Measurement` holds the mean time, cache hit rate and GPU memory of one configuration."""

    micros: float
    hit_rate: float
    gpu_bytes: int


def draw(shapes: list[tuple[int, int]], samples: int) -> list[hotrows.Pool]:
    return [
        hotrows.Pool(f"t{i}", cupy.from_dlpack(zipf(rows, samples * bag).view(samples, bag)))
        for i, (rows, bag) in enumerate(shapes)
    ]


def measure(device: str, shapes: list[tuple[int, int]], samples: int, share: float) -> Measurement:
    def free(db: hotrows.Client) -> int:
        """Return the GPU's free bytes, after CuPy and torch release their cached blocks."""
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
        return db._status().memory_free_bytes

    def reads(db: Any) -> tuple[int, int]:
        counts = [entry.table.counts() for entry in db._body._transport.store.entries()]
        return sum(c["cache_hits"] for c in counts), sum(c["cache_misses"] for c in counts)

    draw(shapes, samples)  # This loads torch's kernels, which must not count as engine memory.
    with hotrows_server.open(device=device) as db:
        before = free(db)
        for i, (rows, _) in enumerate(shapes):
            cache = int(share * rows * DIM * 4)
            db.create_table(
                f"t{i}", dim=DIM, num_rows=rows, init=INIT, placement="host", cache_bytes=cache
            )
        for _ in range(200 if share else 2):
            db.read(draw(shapes, samples))
        used = before - free(db)

        batches = [draw(shapes, samples) for _ in range(CALLS + 1)]
        db.read(batches.pop())
        hits, misses = reads(db)
        began = time.perf_counter()
        for batch in batches:
            db.read(batch)
        taken = 1e6 * (time.perf_counter() - began) / CALLS
        hits, misses = (now - then for now, then in zip(reads(db), (hits, misses), strict=True))

        # An empty keyed table computes the same rows, and has neither cache nor host memory.
        oracle = db.create_table("oracle", dim=DIM, init=INIT)
        for op, result in zip(batches[0], db.read(batches[0]), strict=True):
            assert (result.rows == oracle.pool(op.ids).rows).all()
    return Measurement(taken, hits / (hits + misses), used)


def compare(work: str, cached: Measurement, plain: Measurement) -> Figure:
    speed = plain.micros / cached.micros
    return Figure(
        f"{work}, Zipf 1.05, in host memory",
        f"10% cache {micros(cached.micros)} ({cached.hit_rate:.1%} hits)",
        f"no cache {micros(plain.micros)}",
        f"{speed:.1f}x as fast",
        "3x",
        speed >= 3,
    )


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    one = [measure(device, [(10_000_000, 32)], 32_768, share) for share in (0.1, 0)]
    yield compare("pool 32,768 x 32 of 10M rows, dim 128", *one)

    if not (shapes := criteo_shapes()):
        return
    cached, plain = (measure(device, shapes, 16_384, share) for share in (0.1, 0))
    yield Figure(
        "GPU memory of Criteo's 26 tables, dim 128, with a 10% cache",
        f"{cached.gpu_bytes / GB:.2f} GB",
        f"their rows {sum(rows for rows, _ in shapes) * DIM * 4 / GB:.1f} GB",
        "",
        "2 GB",
        cached.gpu_bytes <= 2 * GB,
    )
    yield compare("pool 16,384 samples of Criteo's 26 tables", cached, plain)
