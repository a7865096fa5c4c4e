"""This benchmark times matrix products and convolutions against torch's, at equal precision.

torch has TF32 and 16-bit sums in matmul turned off, and `cudnn.benchmark` turned on. Whole calls
run back to back for 30 ms by the host's clock, and the result is the median of seven or more
rounds. A convolution has a batch of 64, and its label reads "filter size/stride, channels to
filters at the image's side". The tiled kernel is the matmul that hotrows uses without cuBLASLt.

A small dense op costs the host 13 to 23 µs, or more on a slow host, and much of that is Python.
That cost bounds the quickest convolution, whose kernel takes 17 µs. The host bounds torch's too, so
their ratio varies between hosts. cuDNN's activations take 1.2 times as long as hotrows' own kernels
in float32, and 1.7 times in float16.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.gpu import assert_close, dtype_name, random_pair, run_times, use_device
from benchmarks.measure import Figure, micros
from hotrows_server import dense
from hotrows_server.dense._array import upload
from hotrows_server.dense._backends import open_backend

BATCH = 64
# These layers of ResNet-18 and ResNet-50 are (channels, filters, image side, filter side, stride).
LAYERS = [
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (128, 128, 28, 3, 1),
    (128, 256, 28, 3, 2),
    (256, 256, 14, 3, 1),
    (512, 512, 7, 3, 1),
    (256, 64, 56, 1, 1),
]


def tolerance(dtype: Any) -> float:
    return 2e-5 if dtype == torch.float32 else 1e-3  # TF32 would be off by 3e-4.


def beside_torch(work: str, ours: float, theirs: float) -> Figure:
    speed = theirs / ours
    return Figure(
        work,
        micros(ours),
        f"torch {micros(theirs)}",
        f"{speed:.2f}x as fast",
        "0.95x",
        speed >= 0.95,
    )


def products(dtype: Any) -> Iterator[Figure]:
    (a, left), (b, right) = (random_pair(4096, 4096, dtype=dtype) for _ in range(2))
    without_libraries = open_backend(torch.cuda.current_device(), libraries=())
    c, d = upload(without_libraries, a.numpy()), upload(without_libraries, b.numpy())
    for product in (a @ b, c @ d):
        assert_close(product, left @ right, tolerance(dtype))
    ours, theirs = run_times(lambda: a @ b, lambda: left @ right, rounds=15)
    yield beside_torch(f"matmul, 4,096 square, {dtype_name(dtype)}", ours, theirs)
    (tiled,) = run_times(lambda: c @ d)
    yield Figure(
        "the same by the tiled kernel",
        micros(tiled),
        f"cuBLASLt {micros(ours)}",
        f"{ours / tiled:.2f}x as fast",
        "",
        True,
    )


def convolution(dtype: Any, channels_last: bool, layer: tuple[int, ...]) -> Figure:
    channels, filters, side, size, stride = layer
    pairs = []
    for n, extent in ((BATCH, side), (filters, size)):
        if channels_last:
            pairs.append(
                [
                    each.permute(0, 3, 1, 2)
                    for each in random_pair(n, extent, extent, channels, dtype=dtype)
                ]
            )
        else:
            pairs.append(list(random_pair(n, channels, extent, extent, dtype=dtype)))
    (x, image), (w, weight) = pairs

    def ours() -> dense.Array:
        return dense.conv(x, w, stride=stride, padding=size // 2)

    def theirs() -> Any:
        return F.conv2d(image, weight, None, stride, size // 2)

    assert_close(ours(), theirs(), tolerance(dtype))
    layout = ", channels last" if channels_last else ""
    work = f"convolution {size}x{size}/{stride}, {channels} to {filters} at {side}"
    return beside_torch(f"{work}, {dtype_name(dtype)}{layout}", *run_times(ours, theirs))


def one_image() -> Figure:
    (x, image), (w, weight) = (
        random_pair(1, 1, side, side, dtype=torch.float32) for side in (8192, 3)
    )
    assert_close(dense.conv(x, w), F.conv2d(image, weight), 1e-5)
    ours, theirs, copy = run_times(
        lambda: dense.conv(x, w), lambda: F.conv2d(image, weight), image.clone
    )
    return Figure(
        "3x3 filter over one image, 8,192 square, float32",
        micros(ours),
        f"a copy {micros(copy)}; torch {micros(theirs)}",
        f"{ours / copy:.2f}x a copy's time",
        "1.5x",
        ours <= 1.5 * copy,
    )


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True  # torch then times cuDNN's plans, as hotrows does.
    for dtype in (torch.float16, torch.float32):
        yield from products(dtype)
    for dtype, channels_last in (
        (torch.float32, False),
        (torch.float16, False),
        (torch.float16, True),
    ):
        for layer in LAYERS:
            yield convolution(dtype, channels_last, layer)
    yield one_image()
