"""This benchmark times the CPU backend's dense ops against torch's, with one thread each.

The CPU backend's matmul uses AVX2 at most, and its convolution first copies out each window of the
image.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.measure import Figure, call_times, micros
from hotrows_server import dense

Op = Callable[[Any, Any], Any]


def figure(work: str, shapes: list[tuple[int, ...]], ours: Op, theirs: Op | None = None) -> Figure:
    peer = theirs or ours
    tensors = [torch.randn(shape) for shape in shapes]
    arrays = [dense.array(tensor, device="cpu") for tensor in tensors]
    np.testing.assert_allclose(ours(*arrays), peer(*tensors), rtol=1e-3, atol=1e-2)
    mine, other = call_times(lambda _: ours(*arrays), lambda _: peer(*tensors), repeats=3)
    return Figure(
        f"CPU: {work}",
        micros(mine),
        f"torch {micros(other)}",
        f"{other / mine:.2f}x as fast",
        "",
        True,
    )


def run(device: str) -> Iterator[Figure]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    large: list[tuple[int, ...]] = [(2048, 2048)] * 2
    yield figure("a + b, 2,048 square", large, lambda a, b: a + b)
    yield figure("tanh, 2,048 square", large, lambda a, b: a.tanh())
    yield figure("sum of each row, 2,048 square", large, lambda a, b: a.sum(1))
    yield figure(
        "transpose, 2,048 square", large, lambda a, b: a.T.compact(), lambda a, b: a.T.contiguous()
    )
    yield figure("matmul, 1,024 square", [(1024, 1024)] * 2, lambda a, b: a @ b)
    yield figure(
        "convolution 3x3, 64 to 64 at 56, batch 8",
        [(8, 64, 56, 56), (64, 64, 3, 3)],
        lambda x, w: dense.conv(x, w, padding=1),
        lambda x, w: torch.conv2d(x, w, padding=1),
    )
    torch.set_num_threads(threads)
