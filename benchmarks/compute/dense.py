"""This benchmark times memory-bound dense ops against a device copy and against torch.

Whole calls run back to back for 30 ms by the host's clock, and the result is the median of seven
rounds. Bandwidth counts each array that is read or written once.

`tanh` and the transpose in float16 reach 96% and 80% of an H100's copy, but fall behind an H200's,
which is 40% faster. `tanh` gains 2% to 5% from fewer values or registers per thread, and loses from
more values; torch's kernel shows that it could be faster. The transpose moves 128 bytes of a row at
a time. It is slower with tiles of 32 or 128 in place of 64, and about as fast with wider loads or
another order of tiles.

Rows that are not aligned to 16 bytes are processed one value at a time, except in sums along rows.
At 16,383 x 16,385, adding a row runs at 90% of a copy in float32 and 54% in float16, and a
transpose at 71% and 60%.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.gpu import assert_close, dtype_name, random_pair, run_times, use_device
from benchmarks.measure import Figure, micros
from hotrows_server import dense

SIDE = 16_384

# Each entry has the op, the number of whole arrays that it reads or writes, and its target as a
# share of a copy's bandwidth.
OPS: dict[str, tuple[Callable[[Any, Any], Any], int, float]] = {
    "a + b": (lambda a, b: a + b, 3, 0.85),
    "a * 2.5": (lambda a, b: a * 2.5, 2, 0.85),
    "a + a row": (lambda a, b: a + b[0], 2, 0.85),
    "exp": (lambda a, b: a.exp(), 2, 0.85),
    "tanh": (lambda a, b: a.tanh(), 2, 0.85),
    "sum of all": (lambda a, b: a.sum(), 1, 0.85),
    "sum of each row": (lambda a, b: a.sum(1), 1, 0.85),
    "sum of each column": (lambda a, b: a.sum(0), 1, 0.85),
    "transpose": (
        lambda a, b: a.T.compact() if isinstance(a, dense.Array) else a.T.contiguous(),
        2,
        0.7,
    ),
}


def bandwidths(dtype: Any) -> Iterator[Figure]:
    (a, left), (b, right) = (random_pair(SIDE, SIDE, dtype=dtype) for _ in range(2))
    spare = torch.empty_like(left)

    def figure(name: str, op: Callable[[Any, Any], Any], arrays: int, target: float) -> Figure:
        assert_close(op(a, b), op(left, right), 1e-4 if dtype == torch.float32 else 1e-3)
        ours, theirs, copy = run_times(
            lambda: op(a, b), lambda: op(left, right), lambda: spare.copy_(left)
        )
        share = arrays / ours / (2 / copy)
        return Figure(
            f"{name}, {SIDE:,} square, {dtype_name(dtype)}",
            micros(ours),
            f"torch {micros(theirs)}",
            f"{share:.0%} of a copy's {2 * a.nbytes / copy / 1e3:,.0f} GB/s",
            f"{target:.0%}",
            share >= target,
        )

    return (figure(name, *about) for name, about in OPS.items())


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    for dtype in (torch.float32, torch.float16):
        yield from bandwidths(dtype)
