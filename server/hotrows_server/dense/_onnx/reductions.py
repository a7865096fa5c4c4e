"""This module implements ONNX's reductions, ArgMax, ArgMin and CumSum."""

import math
from collections.abc import Callable

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._elementwise import same_type
from hotrows_server.dense._onnx.arithmetic import div_rem, floats_to_float32, to_float32
from hotrows_server.dense._onnx.generators import iota
from hotrows_server.dense._onnx.registry import OFF, ON, Flag, HostInts, Ints, as_ints, as_item, op
from hotrows_server.dense._operands import as_dtype, is_float
from hotrows_server.dense._reductions import reduce

_Reducer = Callable[[Array, Ints, bool], Array]


def _reduction(name: str) -> Callable[[_Reducer], _Reducer]:
    def register(function: _Reducer) -> _Reducer:
        @op(name)
        def run(
            x: Array,
            axes_input: HostInts | None = None,
            *,
            axes: Ints | None = None,  # Before opset 18, the axes were an attribute.
            keepdims: Flag = ON,
            noop_with_empty_axes: Flag = OFF,
        ) -> Array:
            if axes_input is not None:
                if axes is not None:
                    raise InvalidRequest("give the axes as an input or as an attribute, not both")
                axes = as_ints("the axes", axes_input)
            over = _layout.axes(axes or (() if noop_with_empty_axes else None), x.ndim)
            return function(x, over, bool(keepdims))

        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.sum, x, over, keepdims, dtype=None if x.dtype.kind == "b" else x.dtype)


@_reduction("ReduceMax")
def _max(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.max, x, over, keepdims, allow_empty=True)


@_reduction("ReduceMin")
def _min(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce(ReduceOp.min, x, over, keepdims, allow_empty=True)


@_reduction("ReduceMean")
def _mean(x: Array, over: Ints, keepdims: bool) -> Array:
    """Return the mean. For integers it is computed exactly, and then truncated."""
    if is_float(x):
        return x.mean(over, keepdims=keepdims)
    count = math.prod(x.shape[axis] for axis in over)
    if x.dtype != INT64:
        return same_type(MapOp.divide, x.sum(over, keepdims=keepdims), count).astype(x.dtype)
    # The sum of the values may overflow int64, but the sums of their quotients and remainders do
    # not.
    quotients, remainders = (part.sum(over, keepdims=keepdims) for part in div_rem(x, count))
    carried, rest = div_rem(remainders, count)
    whole = quotients + carried
    above, below = (whole > 0) & (rest < 0), (whole < 0) & (rest > 0)
    return whole - above.astype(INT64) + below.astype(INT64)


@_reduction("ReduceL1")
def _l1(x: Array, over: Ints, keepdims: bool) -> Array:
    return reduce_sum(abs(x), over, keepdims)


@_reduction("ReduceSumSquare")
def _sum_square(x: Array, over: Ints, keepdims: bool) -> Array:
    wide = floats_to_float32(x)
    return as_dtype(reduce_sum(wide * wide, over, keepdims), x.dtype)


@_reduction("ReduceL2")
def _l2(x: Array, over: Ints, keepdims: bool) -> Array:
    return as_dtype(_sum_square(to_float32(x), over, keepdims).sqrt(), x.dtype)


@_reduction("ReduceProd")
def _product(x: Array, over: Ints, keepdims: bool) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in over]
    shape = tuple(x.shape[axis] for axis in kept)
    count = math.prod(x.shape[axis] for axis in over)
    # There is no kernel for a product, so pad with ones to a power of two and multiply the halves.
    factors = floats_to_float32(x).permute(*over, *kept).reshape((count, *shape))
    rest = x._empty((1 << max(count - 1, 0).bit_length(), *shape), factors.dtype)
    rest[:count], rest[count:] = factors, 1
    while half := len(rest) // 2:
        rest = rest[:half] * rest[half:]
    if keepdims:
        shape = tuple(1 if axis in over else extent for axis, extent in enumerate(x.shape))
    return as_dtype(rest, x.dtype).reshape(shape)


def _arg_reduction(name: str, function: ReduceOp) -> None:
    @op(name)
    def run(
        x: Array, *, axis: int = 0, keepdims: Flag = ON, select_last_index: Flag = OFF
    ) -> Array:
        along = _layout.axis(axis, x.ndim)
        # As in torch, a NaN counts as the extreme. `x != x` finds it, since it equals nothing.
        found = (x == reduce(function, x, along, True)) | (x != x)
        positions = iota(x, x.shape[along])[(..., *[None] * (x.ndim - 1 - along))]
        pick, not_found = (ReduceOp.max, 0) if select_last_index else (ReduceOp.min, x.shape[along])
        return reduce(pick, select(found, positions, not_found), along, bool(keepdims))


_arg_reduction("ArgMax", ReduceOp.max)
_arg_reduction("ArgMin", ReduceOp.min)


@op("CumSum")
def _cumsum(x: Array, axis: HostInts, *, exclusive: Flag = OFF, reverse: Flag = OFF) -> Array:
    along = _layout.axis(as_item("the axis", axis), x.ndim)
    order = (along, *(each for each in range(x.ndim) if each != along))
    out = x._empty(x.shape, FLOAT32 if is_float(x) else x.dtype)
    values, sums = (
        each.permute(order)[:: -1 if reverse else 1] for each in (floats_to_float32(x), out)
    )
    if exclusive:
        sums[:1], sums[1:] = 0, values[:-1]
    else:
        sums[...] = values
    # This is a parallel prefix sum: each pass doubles the number of values in each sum.
    for power in range(max(len(sums) - 1, 0).bit_length()):
        reach = 1 << power
        sums[reach:] = sums[reach:] + sums[:-reach]
    return as_dtype(out, x.dtype)
