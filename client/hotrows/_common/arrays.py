"""This module converts inputs to contiguous arrays, and never changes a value silently."""

import struct
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np

from hotrows._common.containers import columns_of, find_unusable, is_list_like, library_of
from hotrows._common.dtypes import (
    DENSE_DTYPES,
    FLOAT32,
    FLOAT_CODES,
    FLOAT_DTYPES,
    FLOATS,
    INT32,
    INT64,
    UINT64,
)
from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.missing_values import (
    INTEGERS,
    KEYS,
    NUMBERS,
    InputSpec,
    complete,
    not_an_array_error,
)
from hotrows._common.strings import Strings, starts_with_string, strings, try_encode_strings

# A NumPy array, or a CuPy array if the transport keeps data on the GPU. This module treats both
# alike.
Array = Any
# A function that converts another library's array to an `Array`. Each transport supplies its own.
ArrayConverter = Callable[[Any], Array]

_FLOAT32_HOLDS_INTEGERS_TO = 2**24
# torch and CuPy never return pinned memory to the system, so a larger array, such as a whole table,
# is copied to ordinary memory.
_MAX_PINNED_BYTES = 64 << 20
# NumPy's own conversion is faster than packing for a list of up to this many values.
_FEW_VALUES = 16


def _tensor_on_host(tensor: Any) -> Any:
    """Return a torch tensor on the CPU. A GPU copies to pinned memory several times as fast."""
    torch = sys.modules["torch"]
    if tensor.is_cuda and tensor.layout is torch.strided and tensor.nbytes <= _MAX_PINNED_BYTES:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor)
    return tensor.cpu()


def _cupy_on_host(array: Any) -> Array:
    if not 0 < array.nbytes <= _MAX_PINNED_BYTES:
        return array.get()
    pinned = sys.modules["cupy"].cuda.alloc_pinned_memory(array.nbytes)
    return array.get(out=np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape))


def to_host(value: Any) -> Array:
    """Return any library's array, or a list, as a NumPy array."""
    # This is a torch tensor. NumPy cannot convert its bfloat16 directly.
    if hasattr(value, "is_floating_point"):
        value = _tensor_on_host(value.detach()).resolve_neg()
        # A float64 is not rounded here, since that would hide an overflow from the caller.
        if not value.is_floating_point() or value.element_size() == 8:
            return value.numpy()
        code = FLOAT_CODES.get(str(value.dtype).removeprefix("torch."))
        return value.float().numpy().astype(FLOATS[code] if code else FLOAT32, copy=False)
    # This is a CuPy array.
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        return _cupy_on_host(value)
    try:
        return np.asarray(value)
    except RuntimeError as error:  # torch raises this for an item that requires a gradient.
        raise ValueError(error) from None


def _convert(what: str, value: Any, to_array: ArrayConverter) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        return to_array(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise not_an_array_error(what, error) from None


def _exact_integers(what: str, value: Any) -> Array:
    """Convert integers one at a time, so that none is rounded.

    NumPy would convert [-1, 2**63] to floats, which merges ids that are close together.
    """
    objects = np.asarray(value, dtype=object)
    exact = []
    for position, item in enumerate(objects.flat):
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            kinds = "integers (or str, in a table of string keys)" if what == "ids" else "integers"
            raise InvalidRequest(
                f"{what} must be {kinds}, but position {position} is {brief(item)}",
                position=position,
            )
        if not -(2**63) <= int(item) < 2**64:
            raise InvalidRequest(
                f"{what} must fit in 64 bits, but position {position} does not", position=position
            )
        exact.append(int(item))
    bits = np.array([item % 2**64 for item in exact], dtype=UINT64).reshape(objects.shape)
    # Keep the sign, so that errors show the ids as they were given.
    return bits.view(INT64) if min(exact) < 0 else bits


def _from_plain_list(value: Any, allowed: tuple[type, ...]) -> Array | Strings | None:
    """Convert a list, or a list of equally long lists, whose items share one type from `allowed`.

    Such a list cannot contain a bool or a missing value, so it needs no further check, and this
    conversion is faster than NumPy's. Return None for any other input.
    """
    if type(value) is not list and type(value) is not tuple:
        return None
    shape = None
    if value and type(value[0]) is list:
        if countOf(map(type, value), list) != len(value) or len(set(map(len, value))) != 1:
            return None
        shape, value = (len(value), len(value[0])), list(chain.from_iterable(value))
    if not value or (kind := type(value[0])) not in allowed:
        return None
    if kind is str:
        encoded = try_encode_strings(value)
        return Strings(shape, encoded.fields) if encoded and shape else encoded
    if countOf(map(type, value), kind) != len(value):
        return None
    code, dtype = ("q", INT64) if kind is int else ("d", np.dtype(np.float64))
    try:
        if len(value) <= _FEW_VALUES:
            array = np.array(value, dtype)
        else:
            array = np.frombuffer(struct.pack(f"{len(value)}{code}", *value), dtype)
    except (struct.error, OverflowError):  # Some integers are beyond int64.
        return None
    return array.reshape(shape) if shape else array


def integers(what: str, value: Any, to_array: ArrayConverter) -> Array:
    """Return the values as a contiguous array of int64 or uint64."""
    if type(value) is np.ndarray and value.dtype is INT64 and value.flags.c_contiguous:
        return value
    if (plain := _from_plain_list(value, (int,))) is not None:
        return plain
    return _integers(what, complete(what, value, INTEGERS), to_array)


def _integers(what: str, value: Any, to_array: ArrayConverter) -> Array:
    array = _convert(what, value, to_array)
    kind = array.dtype.kind
    if kind not in "iu":
        if array.size == 0:  # An empty list has no dtype of its own.
            return np.empty(array.shape, INT64)
        if kind == "O" or not hasattr(value, "dtype"):
            return _exact_integers(what, value)
        raise InvalidRequest(f"{what} must be integers, not {array.dtype}")
    return array.astype(UINT64 if kind == "u" else INT64, order="C", copy=False)


def to_keys(value: Any, to_array: ArrayConverter) -> Array | Strings:
    """Return ids as an array of 64-bit integers, or as encoded strings."""
    if type(value) is np.ndarray and value.dtype is INT64 and value.flags.c_contiguous:
        return value
    if (plain := _from_plain_list(value, (int, str))) is not None:
        return plain
    if type(value) in (int, np.int64) and -(2**63) <= value < 2**63:
        return np.array(value, INT64)
    value = complete("ids", value, KEYS)
    if not isinstance(value, (list, tuple, range, str, int)):
        value = _convert("ids", value, to_array)
        # Return early, because more checks would add to a small lookup's latency.
        if value.dtype.kind == "i":
            return value.astype(INT64, order="C", copy=False)
    return strings(value) if starts_with_string(value) else _integers("ids", value, to_array)


def _numbers(what: str, value: Any, to_array: ArrayConverter, spec: InputSpec) -> Array:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if (plain := _from_plain_list(value, (int, float))) is not None:
        return plain
    return _convert(what, complete(what, value, spec), to_array)


def to_floats(
    what: str, value: Any, to_array: ArrayConverter, spec: InputSpec, *, narrow: bool = False
) -> Array:
    """Return the values as float32. With `narrow`, float16 and bfloat16 are kept as they are."""
    if type(value) is np.ndarray and value.dtype is FLOAT32 and value.flags.c_contiguous:
        return value
    array = _numbers(what, value, to_array, spec)
    dtype = array.dtype
    if dtype == FLOAT32 or (narrow and dtype in FLOAT_DTYPES):
        return array.astype(dtype, order="C", copy=False)
    if dtype.kind not in "fiub" and dtype not in FLOAT_DTYPES:
        raise InvalidRequest(f"{what} must be real numbers, not {dtype}")
    # The engine rejects the resulting infinity and reports its position.
    with np.errstate(over="ignore"):
        return array.astype(FLOAT32, order="C")


def dense_values(what: str, value: Any, to_array: ArrayConverter) -> Array:
    """Return the values in a dtype that dense arrays support.

    Unsupported floats are rounded to float32, and unsupported integers become int32 or int64.
    """
    array = _numbers(what, value, to_array, NUMBERS)
    if array.dtype in DENSE_DTYPES:
        return array
    if 0 not in array.strides:
        return _nearest_dense(what, array, array.shape)
    # A broadcast array can be far larger than its memory, and its size has not been checked yet. So
    # convert only the distinct values, and broadcast them again.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(_nearest_dense(what, distinct, array.shape), array.shape)


def _rounded_to_float32(what: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Round to float32 and reject overflow.

    An error's position is a flat index into `shape`, to which the array will be broadcast.
    """
    with np.errstate(over="ignore"):
        rounded = array.astype(FLOAT32)
    infinite = np.isinf(rounded)
    if infinite.any() and (overflowed := infinite & np.isfinite(array)).any():
        index = np.unravel_index(int(overflowed.argmax()), array.shape)
        position = int(np.ravel_multi_index(index, shape))
        raise InvalidRequest(
            f"{what} must fit in float32, but position {position} is {array[index]!s}",
            reason=Reason.VALUE_OUT_OF_RANGE,
            position=position,
        )
    return rounded


def _nearest_dense(what: str, array: Array, shape: tuple[int, ...]) -> Array:
    dtype = array.dtype
    if np.issubdtype(dtype, np.floating):
        return _rounded_to_float32(what, array, shape)
    if dtype.kind not in "iu":
        kind = "objects, such as integers past 64 bits" if dtype.kind == "O" else dtype
        raise InvalidRequest(f"{what} must be real numbers or booleans, not {kind}")
    if dtype.kind == "u" and array.size and int(array.max()) >= 2**63:
        index = np.unravel_index(int(array.argmax()), array.shape)
        raise InvalidRequest(
            f"{what} must fit in int64, but one is {int(array.max())}",
            reason=Reason.VALUE_OUT_OF_RANGE,
            position=int(np.ravel_multi_index(index, shape)),
        )
    return array.astype(INT32 if np.can_cast(dtype, INT32) else INT64)


def _has_objects(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "") == "O"


def _may_mix_types(value: Any) -> bool:
    if library_of(value) == "polars" and hasattr(value, "dtype"):
        dtype = value.dtype
        while hasattr(dtype, "inner"):  # Nested lists of plain numbers have a single type.
            dtype = dtype.inner
        return bool(dtype.is_nested() or dtype.is_object())
    return is_list_like(type(value)) or _has_objects(value) or bool(columns_of(value))


def _as_objects(what: str, value: Any) -> Array:
    """Return an object array, in which integers stay exact even when they are mixed with floats."""
    if columns := columns_of(value):
        return np.stack([_as_objects(what, column) for column in columns], axis=1)
    if not _may_mix_types(value):
        return to_host(complete(what, value, NUMBERS)).astype(object)
    items = np.asarray(value).tolist() if _has_objects(value) else list(value)
    if not isinstance(items, list):  # The array has no axes.
        return _as_objects(what, items)
    if all(issubclass(kind, int | float | np.number) for kind in set(map(type, items))):
        return np.array(items, object)
    return np.stack([_as_objects(what, item) for item in items])


def reject_rounded_integers(what: str, value: Any, rounded: Array) -> None:
    """Reject an integer that was rounded to float32 because it was mixed with floats.

    The server checks arrays of integers itself, but these integers reach it as floats.
    """
    if rounded.dtype != FLOAT32 or not _may_mix_types(value):
        return
    if not (large_positions := np.flatnonzero(abs(rounded) >= _FLOAT32_HOLDS_INTEGERS_TO)).size:
        return
    items = _as_objects(what, value)
    for position in large_positions.tolist():
        item = items.flat[position]
        if isinstance(item, int | np.integer) and int(item) != float(rounded.flat[position]):
            raise InvalidRequest(
                f"{what} travel as float32, which cannot hold the integer {item} at position "
                f"{position}",
                advice="convert it to a float to have it rounded",
                reason=Reason.VALUE_OUT_OF_RANGE,
                position=position,
            )


def _is_bag(value: Any) -> bool:
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return True
    is_column = library_of(value) is not None and hasattr(value, "__len__")
    # A null Arrow list is not a bag.
    return is_column and getattr(value, "is_valid", True) is not False


def as_bags(what: str, value: Any, spec: InputSpec) -> Sequence[Any] | None:
    """Return a list or column of bags as a sequence, or None if the value does not consist of bags.

    An empty list counts as a list of no bags. Values in bags that are plain lists are not checked
    here.
    """
    if not isinstance(value, list | tuple):
        if not (_has_objects(value) or library_of(value)) or len(getattr(value, "shape", [0])) != 1:
            return None
        column = complete(what, value, spec)
        if isinstance(column, np.ndarray):
            return [] if column.dtype == object and not column.size else None
        return as_bags(what, column, spec) if isinstance(column, list) else None
    if set(map(type, value)) <= {list, tuple}:
        return value
    if not _is_bag(value[0]):
        return None
    for at, bag in enumerate(value):
        if not _is_bag(bag):
            unusable = find_unusable(bag, integers=True)
            raise InvalidRequest(
                f"{what} must be a list for each bag, but position {at} is {brief(bag)}",
                reason=Reason.MISSING_VALUE if unusable and unusable.missing else None,
                position=sum(map(len, value[:at])),
            )
    bags: Sequence[Any] = complete(what, value, spec)
    return bags


def flatten(bags: Any) -> tuple[list[Any], list[int]]:
    """Return the items of a list of bags, and the length of each bag."""
    items: list[Any] = []
    for bag in bags:
        items += bag.tolist() if hasattr(bag, "tolist") else bag
    return items, [len(bag) for bag in bags]
