"""This module implements pooling, by a backend's own kernel or else by reducing over windows."""

from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32
from hotrows_server.dense import _elementwise
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._layout import Shape
from hotrows_server.dense._networks import windows
from hotrows_server.dense._networks.windows import Window
from hotrows_server.dense._operands import is_float, require_floats
from hotrows_server.dense._reductions import extreme, reduce

# These are the kinds of pooling, as the backend's `pool` kernel numbers them.
_MAX, _AVERAGE, _AVERAGE_WITH_PADDING = range(3)
_COUNT_CHUNK = 1 << 16  # This bounds the host memory that counting taps takes.


def _tap_counts(x: Array, window: Window, positions: Shape, with_padding: bool) -> Array:
    """Return how many taps of each window lie in the array, or in the array and its padding."""
    counts = x._colocate(np.ones((), FLOAT32))
    for axis, (size, stride, dilation, before, after) in enumerate(zip(*window, strict=True)):
        extent = x.shape[2 + axis]
        low, high = (-before, extent + after) if with_padding else (0, extent)
        along = x._empty(positions[axis : axis + 1], FLOAT32)
        for at in range(0, len(along), _COUNT_CHUNK):
            starts = np.arange(at, min(at + _COUNT_CHUNK, len(along))) * stride - before
            first, end = (np.clip(-((starts - edge) // dilation), 0, size) for edge in (low, high))
            along[at : at + len(starts)] = (end - first).astype(FLOAT32)
        counts = counts[..., None] * along
    return counts


def _by_reduction(kind: int, out: Array, x: Array, window: Window, order: Shape) -> Array:
    positions = out.shape[2:]
    # The last window may reach past the padding.
    reaches = zip(positions, window.stride, window.spans, window.before, x.shape[2:], strict=True)
    after = tuple(
        max((n - 1) * step + span - pad - extent, 0) for n, step, span, pad, extent in reaches
    )
    pad_value = extreme(x.dtype, False) if kind == _MAX else 0
    taps = windows.unfolded(
        windows.padded(x, window.before, after, pad_value, order), window, positions
    )
    axes = range(2, x.ndim)
    if kind == _MAX:
        return reduce(ReduceOp.max, taps, axes)
    sums = reduce(ReduceOp.sum, taps, axes, dtype=FLOAT32)
    sums /= _tap_counts(x, window, positions, kind == _AVERAGE_WITH_PADDING)
    return _elementwise.run(MapOp.copy, out, sums._view)


def _pool(
    kind: int, x: Array, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Array:
    if kind != _MAX or not isinstance(x, Array):
        require_floats("pooling", x)
    rank = windows.spatial_rank("pooling", x.shape)
    window = windows.window(rank, size, size if stride is None else stride, dilation, padding)
    if any(max(pads) >= span for span, *pads in zip(window.spans, *window[3:], strict=True)):
        raise InvalidRequest(
            f"padding {window.before} and {window.after} must be less than the window, which "
            f"spans {window.spans}"
        )
    positions = window.positions(x.shape[2:], ceil)
    if rank == 1:
        x, window, positions = x[:, :, None], window.in_two_dimensions(), (1, *positions)
    order = windows.axis_order(*x._view[3:], x._backend.gpu is not None)
    out = windows.empty_in_order(x, (*x.shape[:2], *positions), order)
    if out.size:
        x = windows.in_order(x, order)
        if not (is_float(x) and x._backend.kernels.pool(kind, out._view, x._view, window)):
            out = _by_reduction(kind, out, x, window, order)
    return out[:, :, 0] if rank == 1 else out


def max_pool(
    x: Array,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """Pool [batch, channels, *1 to 3 axes] as torch does. The stride is by default the size."""
    return _pool(_MAX, x, size, stride, padding, dilation, ceil_mode)


def average_pool(
    x: Array,
    size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """Pool as `max_pool` does, but take the mean of each window."""
    kind = _AVERAGE_WITH_PADDING if count_include_pad else _AVERAGE
    return _pool(kind, x, size, stride, padding, dilation, ceil_mode)
