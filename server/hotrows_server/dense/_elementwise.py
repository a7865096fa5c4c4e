"""Elementwise ops, and the rules for their operands."""

from __future__ import annotations

import functools
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._arrays import dense_values, to_host
from hotrows._dtypes import BOOL, FLOAT32, FLOAT_CODES, FLOAT_DTYPES, FLOATS, INT64
from hotrows._errors import brief
from hotrows_server.dense import _layout
from hotrows_server.dense._backends.reference import View
from hotrows_server.dense._codes import MapOp
from hotrows_server.dense._operators import Operators

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array

_FLOAT16 = FLOAT_CODES["float16"]
_COMPARISONS = frozenset({MapOp.equal, MapOp.not_equal, MapOp.less, MapOp.less_equal})
_OF_BOOLS = _COMPARISONS | {MapOp.maximum, MapOp.minimum}
_CUDNNS = frozenset({MapOp.relu, MapOp.sigmoid, MapOp.tanh})


def is_float(x: Array) -> bool:
    return x._view[2] in FLOATS


def floats(what: str, x: Any) -> Array:
    """Check the first argument of an op on floats."""
    if not hasattr(x, "_view"):
        raise InvalidRequest(f"{what} takes a dense.array, not {type(x).__name__}")
    if not is_float(x):
        raise InvalidRequest(f"{what} takes floats, not {x.dtype}; convert them with astype")
    checked: Array = x
    return checked


def converted(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def is_number(value: Any) -> bool:
    if (kind := type(value)) in (float, int) or hasattr(kind, "_view"):  # The quick answers.
        return kind in (float, int)
    return isinstance(value, numbers.Real | np.bool_) or (
        isinstance(value, np.generic) and value.dtype in FLOAT_DTYPES
    )


def host_values(data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return data on its way to a dtype, without rounding twice and without wrapping."""
    values: NDArray[Any] = dense_values("an array's values", data, to_host)
    if values.dtype == FLOAT32 and getattr(data, "dtype", np.float64) == np.float64:
        values = np.asarray(data, np.float64)
    if dtype.kind == "i" and values.dtype.kind in "if" and values.size:
        limits, low, high = np.iinfo(dtype), values.min().item(), values.max().item()
        if not limits.min <= low <= high <= limits.max:
            raise InvalidRequest(f"{high if limits.min <= low else low} does not fit in {dtype}")
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)


@functools.lru_cache(maxsize=1024)
def _float_bits(hexadecimal: str, dtype: np.dtype[Any]) -> int:
    """The number comes as text, since 0.0 and -0.0 would be one key."""
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(float.fromhex(hexadecimal), dtype).tobytes(), "little")


def _constant(value: Any, like: Array) -> View:
    dtype = like.dtype
    try:
        if is_float(like):
            return None, _float_bits(float(value).hex(), dtype), like._view[2], (), ()
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if int(value) == value and low <= int(value) <= high:
            return None, int(value) % 2 ** (8 * dtype.itemsize), like._view[2], (), ()
    except (OverflowError, ValueError):
        pass
    raise InvalidRequest(f"{brief(value)} does not fit in {dtype}")


def operand(first: Array, value: Any) -> Array:
    """Return an array of the first's dtype and on its device."""
    alike = type(value) is type(first) and value._view[2] == first._view[2]
    if alike and value._backend is first._backend:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Operators) and not hasattr(value, "_view"):
        raise InvalidRequest("this op keeps no gradients, so it takes no Tensor; pass its data")
    # Lists and float64 have no dtype of ours, so they take the first's if they are of its kind.
    if not hasattr(value, "dtype") or (type(value) is np.ndarray and value.dtype == np.float64):
        kind = dense_values("an array's values", value, to_host).dtype.kind
        if is_float(first) or kind == first.dtype.kind:
            value = host_values(value, first.dtype)
    other = first._beside(value)
    if other.dtype != first.dtype:
        raise InvalidRequest(
            f"operands must share a dtype, not {first.dtype} and {other.dtype}; convert one (a "
            "float is 2.0, not 2), or select by a mask with where"
        )
    return other


def _operand_view(first: Array, value: Any) -> View:
    return _constant(value, first) if is_number(value) else operand(first, value)._view


def run(op: MapOp, out: Array, *inputs: View) -> Array:
    if 0 not in out._view[3]:
        out._backend.kernels.map(op, out._view, *inputs)
    return out


def _result(like: Array, dtype: np.dtype[Any], *inputs: View) -> Array:
    """Its axes nest as the first operand's do, so that both are walked in order."""
    shape = _layout.common_shape(*[view[3] for view in inputs])
    strides = _layout.strides_like(shape, like._view[4]) if shape == like.shape else None
    return like._empty(shape, dtype, strides)


def unary(op: MapOp, x: Array) -> Array:
    if x.dtype.kind == "i" and op in (MapOp.negative, MapOp.absolute, MapOp.relu):
        if op == MapOp.negative:
            return binary(MapOp.subtract, x, 0, True)
        return binary(MapOp.maximum, x, 0 if op == MapOp.relu else -x)
    floats(op.name, x)
    return run(op, _result(x, x.dtype, x._view), x._view)


def activate(op: MapOp, x: Array) -> Array:
    """As `unary`, but by cuDNN where that can."""
    if is_float(x) and x.size and op in _CUDNNS:
        out = _result(x, x.dtype, x._view)
        if out._view[4] == x._view[4] and x._backend.kernels.activate(op, out._view, x._view):
            return out
        return run(op, out, x._view)
    return unary(op, x)


def _beyond_float16(x: Array, other: Any) -> bool:
    """Whether a number would become infinite or lose its digits, though the result may not."""
    if x._view[2] != _FLOAT16 or not is_number(other):
        return False
    return bool(other != 0 and not 2**-14 <= abs(other) <= 65504)


def _compare_with_float(op: MapOp, x: Array, number: float, reflected: bool) -> Array:
    """Compare integers exactly, which as float32 they would not be."""
    if not abs(number) < 2**63:
        return same_type(op, x.astype(FLOAT32), number, reflected)
    x = converted(x, INT64)
    if number.is_integer():
        return same_type(op, x, number, reflected)
    if op in (MapOp.equal, MapOp.not_equal):
        return same_type(MapOp.not_equal if op == MapOp.equal else MapOp.equal, x, x)
    return same_type(MapOp.less if reflected else MapOp.less_equal, x, number // 1, reflected)


def binary(op: MapOp, x: Array, other: Any, reflected: bool = False) -> Array:
    """Integers become float32 to be divided, or in arithmetic with a Python float."""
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
    elif _beyond_float16(x, other):
        wide = same_type(op, x.astype(FLOAT32), other, reflected)
        return wide if op in _COMPARISONS else wide.astype(x.dtype)
    return same_type(op, x, other, reflected)


def same_type(op: MapOp, x: Array, other: Any, reflected: bool = False) -> Array:
    if x.dtype == BOOL and op not in _OF_BOOLS:
        raise InvalidRequest(f"{op.name} takes numbers, not bool; convert them with astype")
    views = x._view, _operand_view(x, other)
    views = views[::-1] if reflected else views
    return run(op, _result(x, BOOL if op in _COMPARISONS else x.dtype, *views), *views)


def logical(op: MapOp, x: Array, other: Any) -> Array:
    if x.dtype != BOOL:
        raise InvalidRequest(f"logical ops take bool, not {x.dtype}")
    return same_type(op, x, other)


def where(mask: Array, yes: Any, no: Any) -> Array:
    typed = [value for value in (yes, no) if not is_number(value)]
    if not typed:
        whole = all(isinstance(value, numbers.Integral) for value in (yes, no))
        first = mask._empty((0,), INT64 if whole else FLOAT32)
    else:
        first = mask._beside(typed[0])
    views = [first._view if typed and v is typed[0] else _operand_view(first, v) for v in (yes, no)]
    return run(MapOp.where, _result(mask, first.dtype, mask._view, *views), mask._view, *views)


def _overlaps(a: View, b: View) -> bool:
    """Whether writing one could change values of the other that are still to be read."""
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


def _source(to: Array, value: Any) -> View:
    """Check a write, and return what to read for it."""
    buffer, _, _, shape, strides = to._view
    if buffer.read_only:
        raise InvalidRequest("the array shares read-only memory; write to a copy()")
    if any(stride == 0 and extent > 1 for extent, stride in zip(shape, strides, strict=True)):
        raise InvalidRequest("a broadcast array has one place for many values; write to a copy()")
    if is_number(value):
        return _constant(value, to)
    source = operand(to, value)
    while source.ndim > to.ndim and source.shape[0] == 1:
        source = source._slice(0)
    _layout.broadcast_strides(*source._view[3:], shape)
    return (source.copy() if _overlaps(to._view, source._view) else source)._view


def assign(to: Array, value: Any) -> None:
    run(MapOp.copy, to, _source(to, value))


def in_place(op: MapOp, x: Array, other: Any) -> Array:
    if x.dtype == BOOL or (op == MapOp.divide and not is_float(x)):
        raise InvalidRequest(f"{op.name} cannot leave its result in an array of {x.dtype}")
    if _beyond_float16(x, other):
        assign(x, binary(op, x, other))
        return x
    return run(op, x, x._view, _source(x, other))
