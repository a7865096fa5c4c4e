"""Ops that combine the values along axes."""

import math
from collections.abc import Callable, Sequence

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._elementwise import same_type
from hotrows_server.dense._onnx.arithmetic import divide, widened
from hotrows_server.dense._onnx.generators import counting
from hotrows_server.dense._onnx.registry import OFF, ON, Flag, Host, Ints, listed, op, single
from hotrows_server.dense._operands import converted, is_float
from hotrows_server.dense._reductions import reduce

_Reducer = Callable[[Array, Ints, bool], Array]


def _reduction(name: str) -> Callable[[_Reducer], _Reducer]:
    def register(function: _Reducer) -> _Reducer:
        @op(name)
        def run(
            x: Array,
            axes_input: Host | None = None,
            *,
            axes: Ints | None = None,  # As before opset 18.
            keepdims: Flag = ON,
            noop_with_empty_axes: Flag = OFF,
        ) -> Array:
            if axes_input is not None:
                if axes is not None:
                    raise InvalidRequest("give the axes as an input or as an attribute, not both")
                axes = listed("the axes", axes_input)
            over = _layout.axes(axes or (() if noop_with_empty_axes else None), x.ndim)
            return function(x, over, bool(keepdims))

        return function

    return register


def _widened_if_float(x: Array) -> Array:
    return converted(x, FLOAT32) if is_float(x) else x


@_reduction("ReduceSum")
def total(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.sum, x, over, keepdims, dtype=None if x.dtype.kind == "b" else x.dtype)


@_reduction("ReduceMax")
def _max(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.max, x, over, keepdims, of_nothing=True)


@_reduction("ReduceMin")
def _min(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.min, x, over, keepdims, of_nothing=True)


@_reduction("ReduceMean")
def _mean(x: Array, over: Ints, keepdims: bool) -> Array:
    return x.mean(over, keepdims=keepdims) if is_float(x) else _whole_mean(x, over, keepdims)


def _whole_mean(x: Array, over: Sequence[int], keepdims: bool) -> Array:
    """The exact mean of integers, truncated."""
    count = math.prod(x.shape[axis] for axis in over)
    if x.dtype != INT64:
        return same_type(MapOp.divide, x.sum(over, keepdims=keepdims), count).astype(x.dtype)
    # Their sum may not fit, but those of their quotients and of their remainders do.
    quotients, remainders = (part.sum(over, keepdims=keepdims) for part in divide(x, count))
    carried, rest = divide(remainders, count)
    whole = quotients + carried
    above, below = (whole > 0) & (rest < 0), (whole < 0) & (rest > 0)
    return whole - above.astype(INT64) + below.astype(INT64)


@_reduction("ReduceL1")
def _l1(x: Array, over: Ints, keepdims: bool) -> Array:
    return total(abs(x), over, keepdims)


@_reduction("ReduceSumSquare")
def _sum_square(x: Array, over: Ints, keepdims: bool) -> Array:
    wide = _widened_if_float(x)
    return converted(total(wide * wide, over, keepdims), x.dtype)


@_reduction("ReduceL2")
def _l2(x: Array, over: Ints, keepdims: bool) -> Array:
    return converted(_sum_square(widened(x), over, keepdims).sqrt(), x.dtype)


@_reduction("ReduceProd")
def _product(x: Array, over: Ints, keepdims: bool) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in over]
    shape = tuple(x.shape[axis] for axis in kept)
    count = math.prod(x.shape[axis] for axis in over)
    # No kernel reduces by products, so halves are multiplied, once ones have evened them out.
    factors = _widened_if_float(x).permute(*over, *kept).reshape((count, *shape))
    rest = x._empty((1 << max(count - 1, 0).bit_length(), *shape), factors.dtype)
    rest[:count], rest[count:] = factors, 1
    while half := len(rest) // 2:
        rest = rest[:half] * rest[half:]
    if keepdims:
        shape = tuple(1 if axis in over else extent for axis, extent in enumerate(x.shape))
    return converted(rest, x.dtype).reshape(shape)


def _position(name: str, function: ReduceOp) -> None:
    @op(name)
    def run(
        x: Array, *, axis: int = 0, keepdims: Flag = ON, select_last_index: Flag = OFF
    ) -> Array:
        along = _layout.axis(axis, x.ndim)
        # A NaN is the extreme, as in torch, and equals nothing.
        found = (x == reduce(function, x, along, True)) | (x != x)
        places = counting(x, x.shape[along])[(..., *[None] * (x.ndim - 1 - along))]
        pick, blank = (ReduceOp.max, 0) if select_last_index else (ReduceOp.min, x.shape[along])
        return reduce(pick, select(found, places, blank), along, bool(keepdims))


_position("ArgMax", ReduceOp.max)
_position("ArgMin", ReduceOp.min)


@op("CumSum")
def _cumulative_sum(x: Array, axis: Host, *, exclusive: Flag = OFF, reverse: Flag = OFF) -> Array:
    along = _layout.axis(single("the axis", axis), x.ndim)
    order = (along, *(each for each in range(x.ndim) if each != along))
    out = x._empty(x.shape, FLOAT32 if is_float(x) else x.dtype)
    values, sums = (
        each.permute(order)[:: -1 if reverse else 1] for each in (_widened_if_float(x), out)
    )
    if exclusive:
        sums[:1], sums[1:] = 0, values[:-1]
    else:
        sums[...] = values
    # Each pass doubles how far back the sums reach.
    for power in range(max(len(sums) - 1, 0).bit_length()):
        reach = 1 << power
        sums[reach:] = sums[reach:] + sums[:-reach]
    return converted(out, x.dtype)
