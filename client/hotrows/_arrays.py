"""Turns what users pass into contiguous arrays, without changing any value in silence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotrows._dtypes import DENSE, FLOAT32, FLOAT_CODES, FLOAT_DTYPES, FLOATS, INT32, INT64, UINT64
from hotrows._errors import InvalidRequest, brief
from hotrows._strings import Strings, starts_with_string, strings

# NumPy's or, where a transport keeps them on the GPU, CuPy's. This module treats both alike.
Array = Any
# Turns another library's array into one of those.
Adopt = Callable[[Any], Array]

_DENSE_DTYPES = frozenset(DENSE.values())


def to_host(value: Any) -> Array:
    if hasattr(value, "is_floating_point"):  # torch, whose bfloat16 NumPy cannot take.
        value = value.detach().cpu().resolve_neg()
        if not value.is_floating_point():
            return value.numpy()
        code = FLOAT_CODES.get(str(value.dtype).removeprefix("torch."))
        return value.float().numpy().astype(FLOATS[code] if code else FLOAT32, copy=False)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    return np.asarray(value)


def _adopt(what: str, value: Any, adopt: Adopt) -> Array:
    if type(value) is np.ndarray:
        return value
    try:
        return adopt(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"{what} do not form an array: {str(error)[:200]}") from None


def _exact_integers(what: str, value: Any) -> Array:
    """NumPy makes floats of [-1, 2**63], which merges ids that are near each other."""
    objects = np.asarray(value, dtype=object)
    exact = []
    for position, item in enumerate(objects.flat):
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            kinds = "integers (or str, in a table of string keys)" if what == "ids" else "integers"
            raise InvalidRequest(
                f"{what} must be {kinds}, but position {position} is {brief(item)}"
            )
        if not -(2**63) <= int(item) < 2**64:
            raise InvalidRequest(f"{what} must fit in 64 bits, but position {position} does not")
        exact.append(int(item))
    bits = np.array([item % 2**64 for item in exact], dtype=UINT64).reshape(objects.shape)
    return bits.view(INT64) if min(exact) < 0 else bits  # So that errors show them as given.


def integers(what: str, value: Any, adopt: Adopt) -> Array:
    """Return 64-bit integers."""
    array = _adopt(what, value, adopt)
    kind = array.dtype.kind
    if kind not in "iu":
        if array.size == 0:  # An empty list has no type of its own.
            return np.empty(array.shape, INT64)
        if kind == "O" or not hasattr(value, "dtype"):
            return _exact_integers(what, value)
        raise InvalidRequest(f"{what} must be integers, not {array.dtype}")
    return array.astype(UINT64 if kind == "u" else INT64, order="C", copy=False)


def keys(value: Any, adopt: Adopt) -> Array | Strings:
    if type(value) is np.ndarray and value.dtype is INT64 and value.flags.c_contiguous:
        return value
    if not isinstance(value, list | tuple | range | str | int):
        value = _adopt("ids", value, adopt)  # Such as a column of a data frame.
    return strings(value) if starts_with_string(value) else integers("ids", value, adopt)


def floats(what: str, value: Any, adopt: Adopt, *, narrow: bool = False) -> Array:
    """Return float32, or with `narrow` any dtype that rows can have."""
    array = _adopt(what, value, adopt)
    dtype = array.dtype
    if dtype == FLOAT32 or (narrow and dtype in FLOAT_DTYPES):
        return array.astype(dtype, order="C", copy=False)
    if dtype.kind not in "fiub" and dtype not in FLOAT_DTYPES:
        raise InvalidRequest(f"{what} must be real numbers, not {dtype}")
    with np.errstate(over="ignore"):  # The engine refuses the infinity, and says where it is.
        return array.astype(FLOAT32, order="C")


def dense_values(what: str, value: Any, adopt: Adopt) -> Array:
    """Return a dtype that dense arrays have: other floats as float32, other integers widened."""
    array = _adopt(what, value, adopt)
    if array.dtype in _DENSE_DTYPES:
        return array
    if 0 not in array.strides:
        return _nearest_dense(what, array)
    # A broadcast array can be of any size, so it stays one until its size has been checked.
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(_nearest_dense(what, distinct), array.shape)


def _nearest_dense(what: str, array: Array) -> Array:
    dtype = array.dtype
    if np.issubdtype(dtype, np.floating):
        with np.errstate(over="ignore"):
            return array.astype(FLOAT32)
    if dtype.kind not in "iu":
        kind = "objects, such as integers past 64 bits" if dtype.kind == "O" else dtype
        raise InvalidRequest(f"{what} must be real numbers or booleans, not {kind}")
    if dtype.kind == "u" and array.size and int(array.max()) >= 2**63:
        raise InvalidRequest(f"{what} must fit in int64, but one is {int(array.max())}")
    return array.astype(INT32 if np.can_cast(dtype, INT32) else INT64)


def _is_bag(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def as_bags(what: str, value: Any) -> Sequence[Any] | None:
    """Return a list or a column of bags, or None if it is no such thing. An empty list is one."""
    if hasattr(value, "to_pylist") or getattr(getattr(value, "dtype", None), "kind", "") == "O":
        column = np.asarray(value)  # Of pyarrow or pandas.
        value = list(column) if column.ndim == 1 and column.dtype == object else None
    if not isinstance(value, list | tuple) or (value and not _is_bag(value[0])):
        return None
    for position, bag in enumerate(value):
        if not _is_bag(bag):
            raise InvalidRequest(
                f"{what} must be a list for each bag, but position {position} is {brief(bag)}"
            )
    return value


def flatten(bags: Any) -> tuple[list[Any], list[int]]:
    """Return the items of a list of bags, and the length of each bag."""
    items: list[Any] = []
    for bag in bags:
        items += bag.tolist() if hasattr(bag, "tolist") else bag
    return items, [len(bag) for bag in bags]
