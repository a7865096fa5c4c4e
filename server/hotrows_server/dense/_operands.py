"""This module converts operands to an op's dtype and device, and finds values that do not fit."""

from __future__ import annotations

import functools
import numbers
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.arrays import dense_values, to_host
from hotrows._common.dtypes import BOOL, FLOAT32, FLOAT_DTYPES, FLOATS
from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows_server.dense._backends.kernel_args import View
from hotrows_server.dense._operators import Operators

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array


def is_float(x: Array) -> bool:
    return x._view[2] in FLOATS


def require_floats(what: str, x: Array) -> Array:
    """Return `x` if it is an array of floats, and raise InvalidRequest otherwise.

    `what` is the subject of the error message. ONNX ops pass "it", as `Op.run` adds their names.
    """
    if not hasattr(x, "_view"):
        raise InvalidRequest(f"{what} takes a dense.array, not {type(x).__name__}")
    if not is_float(x):
        raise InvalidRequest(f"{what} takes floats, not {x.dtype}; convert them with astype")
    return x


def as_dtype(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def is_number(value: Any) -> bool:
    if (kind := type(value)) in (float, int) or hasattr(kind, "_view"):  # This is the fast path.
        return kind in (float, int)
    return isinstance(value, numbers.Real | np.bool_) or (
        isinstance(value, np.generic) and value.dtype in FLOAT_DTYPES
    )


def _out_of_range(value: Any, dtype: np.dtype[Any]) -> InvalidRequest:
    return InvalidRequest(
        f"{brief(value)} does not fit in {dtype}", reason=Reason.VALUE_OUT_OF_RANGE
    )


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the lowest and the highest value of an integer dtype or of bool."""
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def host_values(data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert data to a NumPy array of a dtype. It rounds only once, and rejects an overflow."""
    values: NDArray[Any] = dense_values("an array's values", data, to_host)
    if values.dtype == FLOAT32 and getattr(data, "dtype", np.float64) == np.float64:
        values = np.asarray(data, np.float64)
    if dtype.kind == "i" and values.dtype.kind in "if" and values.size:
        limits, low, high = np.iinfo(dtype), values.min().item(), values.max().item()
        if not limits.min <= low <= high <= limits.max:
            raise _out_of_range(high if limits.min <= low else low, dtype)
    narrowed = dtype in FLOAT_DTYPES and values.dtype not in (dtype, BOOL)
    if narrowed and (beyond := overflowing_values(values, dtype)).size:
        raise _out_of_range(beyond[0].item(), dtype)
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)


@functools.lru_cache(maxsize=1024)
def _float_bits(hexadecimal: str, dtype: np.dtype[Any]) -> int:
    """Return a float's bits. It is passed as text because 0.0 and -0.0 are equal as cache keys."""
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(float.fromhex(hexadecimal), dtype).tobytes(), "little")


def constant(value: Any, like: Array) -> View:
    """Return a view that holds a number in the dtype of `like`, without a buffer."""
    dtype = like.dtype
    try:
        if is_float(like):
            return None, _float_bits(float(value).hex(), dtype), like._view[2], (), ()
        low, high = integer_range(dtype)
        if int(value) == value and low <= int(value) <= high:
            return None, int(value) % 2 ** (8 * dtype.itemsize), like._view[2], (), ()
    except (OverflowError, ValueError):
        pass
    raise _out_of_range(value, dtype)


def operand(first: Array, value: Any) -> Array:
    """Return `value` as an array with the dtype and the device of `first`."""
    alike = type(value) is type(first) and value._view[2] == first._view[2]
    if alike and value._backend is first._backend:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Operators) and not hasattr(value, "_view"):
        raise InvalidRequest("this op keeps no gradients, so it takes no Tensor; pass its data")
    # Lists and float64 arrays have no supported dtype, so they take the dtype of `first` if that is
    # a float or is of their own kind.
    if not hasattr(value, "dtype") or (type(value) is np.ndarray and value.dtype == np.float64):
        kind = dense_values("an array's values", value, to_host).dtype.kind
        if is_float(first) or kind == first.dtype.kind:
            value = host_values(value, first.dtype)
    other = first._colocate(value)
    if other.dtype != first.dtype:
        raise InvalidRequest(
            f"operands must share a dtype, not {first.dtype} and {other.dtype}; convert one (a "
            "float is 2.0, not 2), or select by a mask with where"
        )
    return other


def operand_view(first: Array, value: Any) -> View:
    return constant(value, first) if is_number(value) else operand(first, value)._view


def overflowing_values(values: Any, dtype: np.dtype[Any]) -> Any:
    """Return the finite values of a NumPy or CuPy array that become infinite in a float dtype."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    # Values round to infinity from halfway between the largest one and the next power of two.
    limit = np.float64(2.0**info.maxexp * (1 - 2.0 ** -(info.nmant + 2)))
    sizes = abs(values.astype(np.float64) if values.dtype.kind in "iu" else values)
    return values[(sizes >= limit) & (sizes < np.inf)]


def inexact_integers(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the integers of a NumPy or CuPy array that a dtype cannot hold exactly."""
    if dtype.kind in "bi":
        low, high = integer_range(dtype)
    else:
        high = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)  # type: ignore[no-untyped-call]
        low = -high
    if not values.size or low <= int(values.min()) <= int(values.max()) <= high:
        return np.empty(0, values.dtype)
    host = to_host(values).astype(np.int64)
    beyond: NDArray[Any] = host[(host < low) | (host > high)]
    if dtype.kind in "bi":
        return beyond
    # A float holds a larger integer only if the odd part of it fits in the significand.
    rounded: NDArray[Any] = beyond[abs(beyond // (beyond & -beyond)) > high]
    return np.concatenate([rounded, overflowing_values(beyond, dtype)])
