"""This benchmark times the lookup and pool kernels against a device copy and against torch.

Ids and rows are on the GPU. CUDA's profiler gives the kernel time of both sides, over eight sets of
uniform ids. Bandwidth counts the ids, the rows read and the rows written; the baseline copy reads
and writes 1 GiB. The "whole call" is `table[ids]` or `table.pool(ids)` in process, with CuPy
arrays.

Rows of 64 bytes (dim 16) are bound by the rate of random accesses rather than by bandwidth, so they
reach a larger share of an H100's copy than of an H200's faster one. Gathers of 8 MB or more that
fit in the L2 cache are bound by that cache, so hotrows and torch are within a few percent of each
other on several of them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import cupy
import torch
import torch.nn.functional as F

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, kernel_time, table_of, use_device
from benchmarks.measure import Call, Figure, call_times, micros

ROWS, BAGS, BAG = 10_000_000, 32_768, 32


def draw(rows: int, *shape: int) -> tuple[list[Any], list[Any]]:
    """Return sets of ids for torch, and the same for CuPy."""
    ids = [torch.randint(rows, shape, device="cuda") for _ in range(SETS)]
    return ids, [cupy.from_dlpack(each) for each in ids]


def copy_bandwidth() -> float:
    """Return the bytes that a device copy reads and writes per microsecond."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return float(2 * source.nbytes / kernel_time(lambda _: target.copy_(source), 20))


def large(db: hotrows.Client, dim: int, copy: float) -> Iterator[Figure]:
    weight = torch.randn(ROWS, dim, device="cuda")
    table = table_of(db, weight)
    theirs, ours = draw(ROWS, BAGS, BAG)
    assert torch.equal(torch.from_dlpack(table[ours[0]]), weight[theirs[0]])
    pooled = F.embedding_bag(theirs[0], weight, mode="sum")
    assert torch.allclose(torch.from_dlpack(table.pool(ours[0]).rows), pooled, atol=1e-4)

    def figure(work: str, call: Call, peer: Call, rows_out: int) -> Figure:
        time, target = kernel_time(call, 40), 0.6 if dim == 16 else 0.9
        share = (BAGS * BAG * (8 + 4 * dim) + rows_out * 4 * dim) / time / copy
        return Figure(
            f"{work}, dim {dim}",
            f"{micros(time)} (whole call {micros(call_times(call, repeats=8)[0])})",
            f"torch {micros(kernel_time(peer, 40))}",
            f"{share:.1%} of a copy's {copy / 1e3:,.0f} GB/s",
            f"{target:.0%}",
            share >= target,
        )

    yield figure(
        "gather 1M ids",
        lambda i: table[ours[i % SETS]],
        lambda i: F.embedding(theirs[i % SETS], weight),
        BAGS * BAG,
    )
    yield figure(
        "pool 32,768 x 32",
        lambda i: table.pool(ours[i % SETS]),
        lambda i: F.embedding_bag(theirs[i % SETS], weight, mode="sum"),
        BAGS,
    )


def small(db: hotrows.Client, rows: int, count: int, dim: int, dtype: str) -> Figure:
    weight = torch.randn(rows, dim, device="cuda", dtype=getattr(torch, dtype))
    table = table_of(db, weight)
    theirs, ours = draw(rows, count)
    assert torch.equal(
        torch.from_dlpack(table.lookup(ours[0], dtype=dtype).rows), weight[theirs[0]]
    )
    time = kernel_time(lambda i: table.lookup(ours[i % SETS], dtype=dtype), 200)
    peer = kernel_time(lambda i: F.embedding(theirs[i % SETS], weight), 200)
    work = f"gather {count:,} of {rows:,} rows, dim {dim:,}, {dtype}"
    return Figure(
        work,
        micros(time),
        f"torch {micros(peer)}",
        f"{peer / time:.2f}x as fast",
        "1x",
        time <= peer,
    )


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    copy = copy_bandwidth()
    with hotrows_server.open(device=device) as db:
        for dim in (16, 64, 128):
            yield from large(db, dim, copy)
            torch.cuda.empty_cache()
        for shape in itertools.product(
            (1024, 4096), (2048, 4096), (512, 1024), ("float32", "float16")
        ):
            yield small(db, *shape)
