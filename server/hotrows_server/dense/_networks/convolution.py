"""This module implements convolution, by a backend's own kernel or else by im2col and matmul."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from hotrows import InvalidRequest
from hotrows._common.scalars import integer
from hotrows_server.dense._array import Array, empty
from hotrows_server.dense._backends.kernel_args import MapOp
from hotrows_server.dense._backends.libraries import CUDNN
from hotrows_server.dense._elementwise import run
from hotrows_server.dense._layout import Shape, strides_in_order
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._networks import windows
from hotrows_server.dense._networks.windows import Window
from hotrows_server.dense._operands import operand, require_floats

# This bounds the im2col matrix of one matmul, on a CPU (False) and on a GPU (True). A CPU is
# fastest when the matrix fits in its cache, and a GPU when there are few launches.
_WORKSPACE_BYTES = {False: 4 << 20, True: 64 << 20}


def chunk_positions(weights: Shape, groups: int, itemsize: int, on_gpu: bool) -> int:
    """Return how many output positions one im2col matmul may cover."""
    widest = max(groups * math.prod(weights[1:]), weights[0])
    return max(_WORKSPACE_BYTES[on_gpu] // (widest * itemsize), 1)


def _chunks(extents: Shape, limit: int) -> Iterator[tuple[slice, ...]]:
    """Cut an index space into boxes of at most `limit` positions."""
    steps = []
    for extent in reversed(extents):
        steps.append(step := max(min(extent, limit), 1))
        limit = limit // extent if step == extent else 1
    cuts = (
        [slice(start, start + step) for start in range(0, extent, step)]
        for extent, step in zip(extents, reversed(steps), strict=True)
    )
    return itertools.product(*cuts)


def _by_im2col(out: Array, x: Array, w: Array, window: Window, groups: int, tf32: bool) -> None:
    """Convolve `x`, which is already padded, as one matmul for each chunk of the output."""
    depth = math.prod(w.shape[1:])
    filters = w.compact().reshape(groups, -1, depth)
    taps = windows.unfolded(x, window, out.shape[2:])
    limit = chunk_positions(w.shape, groups, x.dtype.itemsize, x._backend.gpu is not None)
    for images, *box in _chunks((len(out), *out.shape[2:]), limit):
        part = taps[(images, ..., *box)]
        # The order is [channels, *taps, images, *positions], so that each group is one matrix.
        inner = 2 + len(box)
        columns = part.permute(*range(1, inner), 0, *range(inner, part.ndim)).compact()
        product = matmul(filters, columns.reshape(groups, depth, -1), tf32=tf32)
        to = out[(images, ..., *box)].permute(1, 0, *range(2, out.ndim))
        to[...] = product.reshape(to.shape)


class _Plan(NamedTuple):
    """A `_Plan` holds a convolution's validated window and layouts. A 1-D one is planned as 2-D."""

    window: Window
    groups: int
    order: Shape
    operand_strides: tuple[Shape, Shape]  # The strides that the kernels require.
    shape: Shape  # The shape and the strides of the result.
    strides: Shape


def _plan(
    x: Shape,
    x_strides: Shape,
    w: Shape,
    on_gpu: bool,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> _Plan:
    rank = windows.spatial_rank("convolution", x)
    groups = integer("groups", groups, 1, 2**31 - 1)
    if len(w) != len(x) or w[1] * groups != x[1] or w[0] % groups or 0 in w:
        raise InvalidRequest(
            f"weights of shape {w} do not suit an input of shape {x} in {groups} groups; they are "
            "[filters, channels / groups, *taps], with as many filters in each group"
        )
    window = windows.window(rank, w[2:], stride, dilation, padding)
    shape = (x[0], w[0], *window.positions(x[2:]))
    if rank == 1:
        window = window.in_two_dimensions()
        x, x_strides, w, shape = ((*each[:2], 1, each[2]) for each in (x, x_strides, w, shape))
    order = windows.axis_order(x, x_strides, on_gpu)
    x_wanted, w_wanted, strides = (strides_in_order(each, order) for each in (x, w, shape))
    return _Plan(window, groups, order, (x_wanted, w_wanted), shape, strides)


# Planning takes about as long as one of a ResNet's convolutions takes on a GPU.
_cached_plan = functools.lru_cache(maxsize=1024, typed=True)(_plan)


def _convolve(x: Array, w: Array, plan: _Plan, tf32: bool) -> Array:
    window, groups, order, operand_strides, shape, strides = plan
    out = empty(x._backend, shape, x.dtype, strides)
    if 0 in shape:
        return out
    if (x._view[4], w._view[4]) != operand_strides:
        x, w = windows.in_order(x, order), windows.in_order(w, order)
    convolve = x._backend.kernels.convolve
    if convolve(out._view, x._view, w._view, window, groups, tf32):
        return out
    asymmetric = window.before != window.after
    x, window = windows.padded(x, window.before, window.after, 0, order), window.unpadded()
    if not (asymmetric and convolve(out._view, x._view, w._view, window, groups, tf32)):
        x._backend.warn_if_unused(CUDNN)
        _by_im2col(out, x, w, window, groups, tf32)
    return out


def conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    tf32: bool = False,
) -> Array:
    """Convolve [batch, channels, *1 to 3 axes] with [filters, channels / groups, *taps].

    As in torch, the filter is not flipped. An axis's padding may be a pair, (before, after).
    `tf32` lets a GPU round float32 inputs to 11 bits, for its tensor cores.
    """
    w = operand(require_floats("convolution", x), weight)
    shape, strides = x._view[3:]
    on_gpu = x._backend.gpu is not None
    given = shape, strides, w._view[3], on_gpu, stride, padding, dilation, groups
    try:
        plan = _cached_plan(*given)
    except TypeError:  # Lists are not hashable, so they bypass the cache.
        plan = _plan(*given)
    if bias is not None and (bias := operand(x, bias)).shape != w.shape[:1]:
        raise InvalidRequest(f"the bias must have shape {w.shape[:1]}, not {bias.shape}")
    if len(shape) == 3:
        out = _convolve(x[:, :, None], w[:, :, None], plan, bool(tf32))[:, :, 0]
    else:
        out = _convolve(x, w, plan, bool(tf32))
    if bias is not None:
        ones = (1,) * (x.ndim - 2)
        run(MapOp.add, out, out._view, bias._strided(bias.shape + ones, bias._view[4] + ones)._view)
    return out
