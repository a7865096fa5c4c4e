"""Dense ops that memory bounds, beside a copy."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.gpu import assert_close, dtype_name, random_pair, run_times, use_device
from benchmarks.measure import Figure, micros
from hotrows_server import dense

SIDE = 16_384

# The op, the arrays' worth of bytes that it moves, and its target as a share of a copy's bandwidth.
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
