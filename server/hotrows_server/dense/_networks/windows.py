"""This module describes the sliding windows of convolution and pooling.

Arrays are [batch, channels, *spatial axes], with one to three spatial axes. A tap is one element of
a window.
"""

import math
from typing import Any, NamedTuple

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server.dense import _elementwise, _layout
from hotrows_server.dense._array import Array
from hotrows_server.dense._backends.kernel_args import MapOp
from hotrows_server.dense._layout import Shape

_MAX_EXTENT = 2**31 - 1


class Window(NamedTuple):
    """A `Window` has the size, stride, dilation and padding of each spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True))

    def unpadded(self) -> "Window":
        return self._replace(before=(0,) * len(self.size), after=(0,) * len(self.size))

    def in_two_dimensions(self) -> "Window":
        """Add a leading axis of size 1, because cuDNN has no one-dimensional windows."""
        return Window(*((first, *part) for first, part in zip((1, 1, 1, 0, 0), self, strict=True)))

    def positions(self, extents: Shape, ceil: bool = False) -> Shape:
        """Return the output's extents.

        With `ceil`, the last window may overhang the end, provided that it starts before the end
        padding.
        """
        counts = []
        for extent, span, stride, before, after in zip(
            extents, self.spans, self.stride, self.before, self.after, strict=True
        ):
            room = before + extent + after - span
            count = (room + (stride - 1 if ceil else 0)) // stride + 1
            if ceil and (count - 1) * stride >= before + extent:
                count -= 1
            if count < 1 or not extent:
                raise InvalidRequest(
                    f"a window that spans {self.spans} does not fit in {extents} with padding "
                    f"{self.before} and {self.after}"
                )
            counts.append(count)
        return tuple(counts)


def spatial_rank(what: str, shape: Shape) -> int:
    if not 3 <= len(shape) <= 5:
        raise InvalidRequest(
            f"{what} takes [batch, channels] and 1 to 3 more axes, not shape {shape}"
        )
    return len(shape) - 2


def _for_each_axis(what: str, value: Any, rank: int, minimum: int) -> Shape:
    given = (value,) * rank if type(value) is int else _layout.integers(what, value)
    if len(given) != rank and not getattr(value, "ndim", 1):
        given *= rank
    if len(given) != rank or not minimum <= min(given) <= max(given) <= _MAX_EXTENT:
        raise InvalidRequest(
            f"{what} must be {rank} integers from {minimum} to {_MAX_EXTENT:,}, not {brief(value)}"
        )
    return given


def window(rank: int, size: Any, stride: Any, dilation: Any, padding: Any) -> Window:
    """Validate a window. Each argument is one integer, or has an integer for each axis.

    The padding of an axis may also be a pair, (before, after).
    """
    before = after = padding
    if isinstance(padding, list | tuple):
        pairs = [each if isinstance(each, list | tuple) else (each, each) for each in padding]
        if any(len(pair) != 2 for pair in pairs):
            raise InvalidRequest(f"padding must be (before, after) pairs, not {brief(padding)}")
        before, after = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return Window(
        _for_each_axis("the window's size", size, rank, 1),
        _for_each_axis("the strides", stride, rank, 1),
        _for_each_axis("the dilations", dilation, rank, 1),
        _for_each_axis("the padding", before, rank, 0),
        _for_each_axis("the padding", after, rank, 0),
    )


def axis_order(shape: Shape, strides: Shape, on_gpu: bool) -> Shape:
    """Return the axis order to use. On a GPU, channels-last input stays so, for tensor cores."""
    order = tuple(range(len(shape)))
    if not on_gpu or _layout.is_compact(shape, strides):
        return order
    last = (0, *order[2:], 1)
    return last if _layout.is_compact(shape, strides, last) else order


def in_order(x: Array, order: Shape) -> Array:
    """Return `x` contiguous in this axis order, with the exact strides that cuDNN expects."""
    shape, strides = x._view[3:]
    if (wanted := _layout.strides_in_order(shape, order)) == strides:
        return x
    if _layout.is_compact(shape, strides, order):
        return x._strided(shape, wanted)
    return _elementwise.run(MapOp.copy, empty_in_order(x, shape, order), x._view)


def empty_in_order(like: Array, shape: Shape, order: Shape) -> Array:
    return like._empty(shape, like.dtype, _layout.strides_in_order(shape, order))


def padded(x: Array, before: Shape, after: Shape, value: float, order: Shape) -> Array:
    if not any(before + after):
        return x
    extents = x.shape[2:]
    shape = (*x.shape[:2], *map(sum, zip(before, extents, after, strict=True)))
    out = empty_in_order(x, shape, order)
    out.fill(value)
    inside = (slice(start, start + extent) for start, extent in zip(before, extents, strict=True))
    _elementwise.run(MapOp.copy, out._slice((..., *inside)), x._view)
    return out


def unfolded(x: Array, window: Window, positions: Shape) -> Array:
    """Return a view of a padded array as [batch, channels, *taps, *positions]."""
    strides = x._view[4]
    taps = map(math.prod, zip(strides[2:], window.dilation, strict=True))
    moves = map(math.prod, zip(strides[2:], window.stride, strict=True))
    shape = (*x.shape[:2], *window.size, *positions)
    steps = (*strides[:2], *taps, *moves)
    return x._strided(shape, tuple(s if n > 1 else 0 for n, s in zip(shape, steps, strict=True)))
