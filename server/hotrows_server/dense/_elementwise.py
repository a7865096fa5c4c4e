"""This module implements elementwise ops and assignment."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import BOOL, FLOAT32, FLOAT_CODES, INT64
from hotrows._common.errors import Reason
from hotrows_server.dense import _layout
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp, View, as_numpy
from hotrows_server.dense._errors import raise_if_any
from hotrows_server.dense._operands import (
    as_dtype,
    constant,
    is_float,
    is_number,
    operand,
    operand_view,
    require_floats,
)
from hotrows_server.dense._reductions import reduce
from hotrows_server.dense._saved import before_write

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array

_FLOAT16 = FLOAT_CODES["float16"]
_COMPARISONS = frozenset({MapOp.equal, MapOp.not_equal, MapOp.less, MapOp.less_equal})
_BOOL_OPS = _COMPARISONS | {MapOp.maximum, MapOp.minimum}
_CUDNN_OPS = frozenset({MapOp.relu, MapOp.sigmoid, MapOp.tanh})


def run(op: MapOp, out: Array, *inputs: View) -> Array:
    if 0 not in out._view[3]:
        out._backend.kernels.map(op, out._view, *inputs)
    return out


def _output(like: Array, dtype: np.dtype[Any], *inputs: View) -> Array:
    """Allocate an op's output in the first operand's axis order, so both are accessed in order."""
    shape = _layout.broadcast_shapes(*[view[3] for view in inputs])
    strides = _layout.strides_like(shape, like._view[4]) if shape == like.shape else None
    return like._empty(shape, dtype, strides)


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    """Convert without a check. To an integer, floats truncate and saturate, and NaN becomes 0."""
    return run(MapOp.copy, x._empty(x.shape, dtype), x._view)


def checked_cast(x: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "i" and is_float(x) and x.size:
        low, high = (reduce(op, x, None, dtype=FLOAT32) for op in (ReduceOp.min, ReduceOp.max))
        limit = -float(np.iinfo(dtype).min)
        error = InvalidRequest(
            f"a value is NaN, infinite or out of range, so it cannot become {dtype}",
            advice="replace or clip such values first",
            reason=Reason.VALUE_OUT_OF_RANGE,
        )
        raise_if_any(~((low >= -limit) & (high < limit)), error)
    return cast(x, dtype)


def _check_division(op: MapOp, out: Array, first: View, second: View) -> None:
    """Reject an integer division by zero, because integers have no infinity to return."""
    if op not in (MapOp.divide, MapOp.power) or is_float(out) or not out.size:
        return
    a, b = (type(out)(out._backend, view) for view in (first, second))
    if second[0] is None:  # A constant can be checked without waiting for the device.
        number = as_numpy(second).item()
        if (number != 0) if op == MapOp.divide else (number >= 0):
            return
    if op == MapOp.divide:
        zero, problem = b == 0, "an integer is divided by zero"
    else:
        zero, problem = (a == 0) & (b < 0), "the integer zero is raised to a negative power"
    advice = "replace the zeros first, or use floats"
    raise_if_any(zero, InvalidRequest(problem, advice=advice, reason=Reason.DIVISION_BY_ZERO))


def unary(op: MapOp, x: Array) -> Array:
    if x.dtype.kind == "i" and op in (MapOp.negative, MapOp.absolute, MapOp.relu):
        if op == MapOp.negative:
            return binary(MapOp.subtract, x, 0, True)
        return binary(MapOp.maximum, x, 0 if op == MapOp.relu else -x)
    require_floats(op.name, x)
    return run(op, _output(x, x.dtype, x._view), x._view)


def activate(op: MapOp, x: Array) -> Array:
    """Apply an op as `unary` does, but through cuDNN where cuDNN supports it."""
    if is_float(x) and x.size and op in _CUDNN_OPS:
        out = _output(x, x.dtype, x._view)
        if out._view[4] == x._view[4] and x._backend.kernels.activate(op, out._view, x._view):
            return out
        return run(op, out, x._view)
    return unary(op, x)


def _needs_float32(x: Array, other: Any) -> bool:
    """Return whether `other` is a number that would overflow or underflow a float16 `x`.

    The result of the op may still fit in float16.
    """
    if x._view[2] != _FLOAT16 or not is_number(other):
        return False
    return bool(other != 0 and not 2**-14 <= abs(other) <= 65504)


def _compare_with_float(op: MapOp, x: Array, number: float, reflected: bool) -> Array:
    """Compare integers with a float exactly. Converting them to float32 would round them."""
    if not abs(number) < 2**63:
        return same_type(op, x.astype(FLOAT32), number, reflected)
    x = as_dtype(x, INT64)
    if number.is_integer():
        return same_type(op, x, number, reflected)
    if op in (MapOp.equal, MapOp.not_equal):
        return same_type(MapOp.not_equal if op == MapOp.equal else MapOp.equal, x, x)
    return same_type(MapOp.less if reflected else MapOp.less_equal, x, number // 1, reflected)


def binary(op: MapOp, x: Array, other: Any, reflected: bool = False) -> Array:
    """Apply a binary op. Integers become float32 in a division or beside a Python float."""
    if not is_float(x):
        if is_number(other) and not isinstance(other, numbers.Integral | np.bool_):
            if op in _COMPARISONS:
                return _compare_with_float(op, x, float(other), reflected)
            x = x.astype(FLOAT32)
        elif op == MapOp.divide:
            other = other if is_number(other) else operand(x, other).astype(FLOAT32)
            x = x.astype(FLOAT32)
    elif op == MapOp.power and not reflected and is_number(other) and other in (2, 0.5):
        return binary(MapOp.multiply, x, x) if other == 2 else unary(MapOp.sqrt, x)
    elif _needs_float32(x, other):
        wide = same_type(op, x.astype(FLOAT32), other, reflected)
        return wide if op in _COMPARISONS else wide.astype(x.dtype)
    return same_type(op, x, other, reflected)


def same_type(op: MapOp, x: Array, other: Any, reflected: bool = False) -> Array:
    """Apply a binary op to operands of one dtype, without the promotions that `binary` makes."""
    if x.dtype == BOOL and op not in _BOOL_OPS:
        raise InvalidRequest(f"{op.name} takes numbers, not bool; convert them with astype")
    views = x._view, operand_view(x, other)
    views = views[::-1] if reflected else views
    out = _output(x, BOOL if op in _COMPARISONS else x.dtype, *views)
    _check_division(op, out, *views)
    return run(op, out, *views)


def logical(op: MapOp, x: Array, other: Any) -> Array:
    if x.dtype != BOOL:
        raise InvalidRequest(f"logical ops take bool, not {x.dtype}")
    return same_type(op, x, other)


def where(mask: Array, yes: Any, no: Any) -> Array:
    typed = [value for value in (yes, no) if not is_number(value)]
    if not typed:
        integral = all(isinstance(value, numbers.Integral) for value in (yes, no))
        first = mask._empty((0,), INT64 if integral else FLOAT32)
    else:
        first = mask._colocate(typed[0])
    views = [first._view if typed and v is typed[0] else operand_view(first, v) for v in (yes, no)]
    return run(MapOp.where, _output(mask, first.dtype, mask._view, *views), mask._view, *views)


def _overlaps(a: View, b: View) -> bool:
    """Return whether writing to `a` could change values of `b` that have not been read yet."""
    if b[0] is None or a == b:
        return False
    first, second = a[0], b[0]
    return bool(
        first is second
        or (
            first.address < second.address + second.nbytes
            and second.address < first.address + first.nbytes
            and (first.shared or second.shared)
        )
    )


def _checked_source(to: Array, value: Any) -> View:
    """Validate an assignment, and return the view to read from, copied if it overlaps `to`."""
    buffer, _, _, shape, strides = to._view
    if buffer.read_only:
        raise InvalidRequest("the array shares read-only memory; write to a copy()")
    if any(stride == 0 and extent > 1 for extent, stride in zip(shape, strides, strict=True)):
        raise InvalidRequest("a broadcast array has one place for many values; write to a copy()")
    if is_number(value):
        return constant(value, to)
    source = operand(to, value)
    while source.ndim > to.ndim and source.shape[0] == 1:
        source = source._slice(0)
    _layout.broadcast_strides(*source._view[3:], shape)
    return (source.copy() if _overlaps(to._view, source._view) else source)._view


def assign(to: Array, value: Any) -> None:
    source = _checked_source(to, value)
    before_write(to._view[0])
    run(MapOp.copy, to, source)


def in_place(op: MapOp, x: Array, other: Any) -> Array:
    if x.dtype == BOOL or (op == MapOp.divide and not is_float(x)):
        raise InvalidRequest(f"{op.name} cannot leave its result in an array of {x.dtype}")
    if _needs_float32(x, other):
        assign(x, binary(op, x, other))
        return x
    source = _checked_source(x, other)
    _check_division(op, x, x._view, source)
    before_write(x._view[0])
    return run(op, x, x._view, source)
