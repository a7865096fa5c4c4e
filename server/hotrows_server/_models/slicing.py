"""This module cuts the kernels of a request into slices, each of which a GPU runs in a short time.

A kernel cannot be stopped, and a GPU that drives a display is reset if one runs for long. A large
kernel is therefore cut into pieces. The host also waits for each slice of kernels before it queues
the next, so other requests run in between, and a cancelled one leaves at most one slice to run.

Work is estimated in float32 multiply-adds. The cuts depend only on shapes and dtypes, and not on
the device or on its load, so a request always gives the same bits.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from hotrows._common.dtypes import DENSE, FLOAT32
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import MapOp, View
from hotrows_server.dense._elementwise import run
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._networks.windows import Window
from hotrows_server.dense._operands import as_dtype

# At their peak rates, an H200 does this much in 1 ms, and an RTX 3060 in 5 ms.
_SLICE_WORK = 1 << 35
# On an H200, tensor cores are about this many times as fast as float32 arithmetic. They need each
# line of a matrix to be a multiple of 16 bytes for their full speed.
_16_BIT_SPEEDUP, _TF32_SPEEDUP, _TENSOR_CORE_ALIGNMENT = 16, 4, 16
_VALUE_WORK = 64  # Reading or writing a value takes as long as this many multiply-adds.
_LAUNCH_WORK = 1 << 25  # This keeps a slice to 1,024 kernels, however small they are.
# A GPU multiplies matrices in tiles, and a tile takes the same time however little of it is used.
_TILE_SIDE, _TILE_DEPTH = 128, 32
_PARALLEL_TILES = 32  # Fewer tiles than this take as long, because they leave the GPU partly idle.
# One block of threads may loop over all the terms of a sum. These bound the terms of a matmul or a
# convolution, and the values of one channel in a batch normalisation.
_MAX_DEPTH, _MAX_CHANNEL_VALUES = 1 << 17, 1 << 24
# A float32 slice of this depth has 128 tiles, about one for each multiprocessor of an H200.
_FULL_GPU_DEPTH = 1 << 14
_SCRATCH_VALUES = 1 << 24  # This bounds the float32 copies that a deeper matmul makes at one time.
_CUDNN_ALIGNMENT = 16
_ACTIVATIONS = (MapOp.copy, MapOp.relu, MapOp.gelu_tanh)

# An op that reads and writes no more values than this has nothing to cut.
MAX_UNSLICED_VALUES = 2 * _MAX_DEPTH


def sliced(backend: Backend) -> Backend:
    """Return a backend that runs one request's kernels on `backend`, in slices."""
    return _SlicedKernels(backend).backend()


def rebound(value: Any, backend: Backend) -> Any:
    """Return an array as an array of a backend that wraps its own, and anything else as it is."""
    return Array(backend, value._view) if isinstance(value, Array) else value


def _size(view: View) -> int:
    return math.prod(view[3])


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _speedup(code: int, tf32: bool, *extents: int) -> int:
    """Return how many multiply-adds of a product with these extents count as one in float32."""
    itemsize = DENSE[code].itemsize
    if math.gcd(*extents) * itemsize % _TENSOR_CORE_ALIGNMENT:
        return 1
    return _16_BIT_SPEEDUP if itemsize == 2 else _TF32_SPEEDUP if tf32 else 1


def _result_work(b: View, tf32: bool) -> int:
    """Return the work for one value of a matmul's result, including the unused part of a tile."""
    _, depth, columns = b[3]
    return _round_up(depth // _speedup(b[2], tf32, depth, columns) or 1, _TILE_DEPTH)


def matmul_work(out: View, b: View, tf32: bool) -> int:
    """Return the work of a matmul on a GPU, given its result and its right operand."""
    batch, rows, columns = out[3]
    results = batch * _round_up(rows, _TILE_SIDE) * _round_up(columns, _TILE_SIDE)
    return results * _result_work(b, tf32)


def _pieces(extent: int, work_each: int, unit: int = 1) -> list[range]:
    """Cut an axis into ranges of at most a slice's work, or else of `unit` positions."""
    fits = _SLICE_WORK // max(work_each, 1)
    step = extent if fits >= extent else max(fits // unit, 1) * unit
    return [range(start, min(start + step, extent)) for start in range(0, extent, step)]


def _part(view: View, axis: int, piece: range) -> View:
    buffer, offset, code, shape, strides = view
    shape = (*shape[:axis], len(piece), *shape[axis + 1 :])
    return buffer, offset + piece.start * strides[axis], code, shape, strides


class _SlicedKernels:
    """`_SlicedKernels` takes the place of a backend's kernels, and passes the calls on in slices.

    It calls the backend's `synchronize` between one slice and the next.
    """

    def __init__(self, inner: Backend) -> None:
        self._inner, self._kernels = inner, inner.kernels
        self._queued = 0

    def backend(self) -> Backend:
        backend = copy.copy(self._inner)
        backend.kernels = self  # type: ignore[assignment]
        return backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def _make_room(self, work: int) -> None:
        """Start a new slice if the next kernel, with this much work, does not fit in this one."""
        work += _LAUNCH_WORK
        if self._queued and self._queued + work > _SLICE_WORK:
            self._kernels.synchronize()
            self._queued = 0
        self._queued += work

    # The next three kernels need no cutting, because the limit on memory bounds their results.

    def map(self, op: int, out: View, *inputs: View) -> None:
        self._make_room(_size(out) * (1 + len(inputs)) * _VALUE_WORK)
        self._kernels.map(op, out, *inputs)

    def rows(self, out: View, values: View, rows: View, ends: View | None) -> None:
        self._make_room((2 * _size(out) + _size(rows)) * _VALUE_WORK)
        self._kernels.rows(out, values, rows, ends)

    def activate(self, op: int, out: View, x: View) -> bool:
        self._make_room(2 * _size(out) * _VALUE_WORK)
        return self._kernels.activate(op, out, x)

    def normalise(self, arrays: Sequence[View], epsilon: float, measures: bool) -> bool:
        batch, _, rest = arrays[0][3]
        if measures and batch * rest > _MAX_CHANNEL_VALUES:
            return False
        self._make_room(4 * _size(arrays[0]) * _VALUE_WORK)
        return self._kernels.normalise(arrays, epsilon, measures)

    def reduce(self, op: int, out: View, values: View) -> None:
        work = _size(values) * _VALUE_WORK
        if work <= _SLICE_WORK or _size(out) == 1:
            self._make_room(work)
            return self._kernels.reduce(op, out, values)
        axis = out[3].index(extent := max(out[3]))
        for piece in _pieces(extent, work // extent):
            self._make_room(work // extent * len(piece))
            self._kernels.reduce(op, _part(out, axis, piece), _part(values, axis, piece))

    def matmul(
        self, out: View, a: View, b: View, bias: View | None, activation: int, tf32: bool
    ) -> None:
        batch, rows, depth = a[3]
        if depth > _MAX_DEPTH:
            return self._deep_matmul(out, a, b, bias, activation, tf32, _MAX_DEPTH)
        result_work = _result_work(b, tf32)
        few_tiles = result_work > 2 * _FULL_GPU_DEPTH and matmul_work(out, b, tf32) > _SLICE_WORK
        if few_tiles and DENSE[out[2]] == FLOAT32:  # Slices of rows would leave the GPU half idle.
            return self._deep_matmul(out, a, b, bias, activation, tf32, _FULL_GPU_DEPTH)
        row_work = _round_up(b[3][2], _TILE_SIDE) * result_work
        least_work = _PARALLEL_TILES * _TILE_SIDE**2 * result_work
        for matrices in _pieces(batch, _round_up(rows, _TILE_SIDE) * row_work):
            to, left, right = (_part(each, 0, matrices) for each in (out, a, b))
            for piece in _pieces(rows, row_work, _TILE_SIDE):
                work = len(matrices) * _round_up(len(piece), _TILE_SIDE) * row_work
                self._make_room(max(work, least_work))
                self._kernels.matmul(
                    _part(to, 1, piece), _part(left, 1, piece), right, bias, activation, tf32
                )

    def _deep_matmul(
        self,
        out: View,
        a: View,
        b: View,
        bias: View | None,
        activation: int,
        tf32: bool,
        max_depth: int,
    ) -> None:
        """Cut a matmul along its depth, and add the partial products in order, in float32."""
        backend = self.backend()
        left, right = Array(backend, a), Array(backend, b)
        batch, rows, columns = out[3]
        step = min(max(_SCRATCH_VALUES // (batch * (rows + columns)), 1), max_depth)
        total = left._empty(out[3], FLOAT32)
        total[...] = 0 if bias is None else as_dtype(Array(backend, bias), FLOAT32)
        for start in range(0, left.shape[2], step):
            terms = slice(start, start + step)
            parts = as_dtype(left[..., terms], FLOAT32), as_dtype(right[:, terms], FLOAT32)
            total += matmul(*parts, tf32=tf32)
        if activation:
            run(_ACTIVATIONS[activation], total, total._view)
        run(MapOp.copy, Array(backend, out), total._view)

    def convolve(
        self, out: View, x: View, w: View, window: Window, groups: int, tf32: bool
    ) -> bool:
        filters, depth = w[3][0], math.prod(w[3][1:])
        speedup = _speedup(w[2], tf32, w[3][1], filters // groups)
        return depth <= _MAX_DEPTH and self._by_images(
            lambda to, images: self._kernels.convolve(to, images, w, window, groups, tf32),
            out,
            x,
            math.prod(out[3][2:]) * depth * (filters + groups * _VALUE_WORK) // speedup,
        )

    def pool(self, kind: int, out: View, x: View, window: Window) -> bool:
        return self._by_images(
            lambda to, images: self._kernels.pool(kind, to, images, window),
            out,
            x,
            math.prod(out[3][1:]) * math.prod(window.size) * _VALUE_WORK,
        )

    def _by_images(
        self, kernel: Callable[[View, View], bool], out: View, x: View, image_work: int
    ) -> bool:
        """Run an optional kernel on a few images at a time, or decline if they are too much work.

        The op then falls back to matmuls or reductions, which can be cut more finely.
        """
        image_bytes = math.prod(out[3][1:]) * DENSE[out[2]].itemsize
        aligned_images = _CUDNN_ALIGNMENT // math.gcd(_CUDNN_ALIGNMENT, image_bytes)
        pieces = _pieces(out[3][0], image_work, aligned_images)
        if len(pieces[0]) * image_work > 2 * _SLICE_WORK:  # The fallback is slower, so allow more.
            return False
        for piece in pieces:
            self._make_room(len(piece) * image_work)
            if not kernel(_part(out, 0, piece), _part(x, 0, piece)):
                return False
        return True
