"""This module unwraps containers that can mark a value as missing, and detects those marks.

`np.asarray` is not safe for these containers. It drops a mask, turns integers into floats to make
room for NaN, and can read a null of an Arrow dictionary as another entry.

Each library is recognised from the type of the value, so this module imports no library that the
caller has not already used.
"""

import array
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np


class UnusableValueError(Exception):
    """This exception reports a missing value, or a bool where integers are expected."""

    def __init__(self, shown: str, *, missing: bool = True) -> None:
        self.shown, self.missing = shown, missing


def unwrap(value: Any, integers: bool) -> Any:
    """Return the values as plain lists or arrays, or raise `UnusableValueError`.

    Set `integers` for ids, lengths and offsets. A NaN then counts as missing, and a bool is
    rejected. torch and CuPy arrays stay on their device.
    """
    kind: type = type(value)
    return _unwrapper(kind)(value, integers)


def find_unusable(value: Any, integers: bool) -> UnusableValueError | None:
    """Return the exception that `unwrap` would raise, or None."""
    try:
        unwrap(value, integers)
    except UnusableValueError as unusable:
        return unusable
    return None


def library_of(value: Any) -> str | None:
    """Return "pandas", "polars" or "pyarrow" if the value's class belongs to that library."""
    kind: type = type(value)
    return _library(kind)


@functools.lru_cache(maxsize=256)
def _library(kind: type) -> str | None:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((name for name in packages if name in ("pandas", "polars", "pyarrow")), None)


@functools.lru_cache(maxsize=256)
def _unwrapper(kind: type) -> Callable[[Any, bool], Any]:
    if library := _library(kind):
        return {"pandas": _pandas, "polars": _polars, "pyarrow": _arrow}[library]
    if issubclass(kind, np.ndarray):
        return _numpy if kind is np.ndarray or not issubclass(kind, np.ma.MaskedArray) else _masked
    if hasattr(kind, "is_floating_point"):
        return _masked_tensor if hasattr(kind, "get_mask") else _tensor
    return _sequence if is_list_like(kind) else _other


def is_list_like(kind: type) -> bool:
    """Return whether a class is a sequence whose items can be of any types."""
    flat = str, bytes, bytearray, memoryview, range, array.array
    return issubclass(kind, Sequence) and not issubclass(kind, flat)


def _other(value: Any, integers: bool) -> Any:
    if value is None:
        raise UnusableValueError("None")
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        raise UnusableValueError("NaT")
    if integers:
        if isinstance(value, float | np.floating) and np.isnan(value):
            raise UnusableValueError("NaN")
        if isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", "") == "b":
            raise UnusableValueError("a bool", missing=False)
    return value


_NUMPY_INTEGERS = {np.dtype(code).type for code in np.typecodes["AllInteger"]}
# Values of these types need no check. The first set applies with `integers`, the second without.
_SAFE_AS_INTEGERS = frozenset({int, str, bytes, np.str_, *_NUMPY_INTEGERS})
_SAFE = _SAFE_AS_INTEGERS | {float, bool, np.float16, np.float32, np.float64, np.bool_}


def _sequence(items: Any, integers: bool) -> Any:
    items = items if isinstance(items, (list, tuple)) else list(items)
    # Checking only the set of item types avoids a Python loop over the items in the common cases.
    safe = _SAFE_AS_INTEGERS if integers else _SAFE
    types = set(map(type, items))
    if types <= {list, tuple}:
        types = set(map(type, chain.from_iterable(items)))
    elif types == {np.ndarray}:
        types = {dtype.type for dtype in set(map(attrgetter("dtype"), items))}
        safe -= {str}  # `str` is the scalar type of StringDType, which can hold nulls.
    return items if types <= safe else [unwrap(item, integers) for item in items]


def _numpy(values: Any, integers: bool) -> Any:
    kind = values.dtype.kind
    if kind in "iu" or not values.size:
        return values
    if kind == "O":
        if set(map(type, values.flat)) == {str}:
            return values
        return unwrap(values.tolist(), integers)  # As a list, the cells can later form one array.
    if hasattr(values.dtype, "na_object"):
        # A StringDType can use any object for its nulls. This cast turns them into NaN for `isnan`.
        if np.isnan(values.astype(type(values.dtype)(na_object=np.nan))).any():
            raise UnusableValueError("null")
    elif kind in "mM" and np.isnat(values).any():
        raise UnusableValueError("NaT")
    elif integers and kind == "f" and np.isnan(values).any():
        raise UnusableValueError("NaN")
    elif integers and kind == "b":
        raise UnusableValueError("a bool", missing=False)
    return values


def _masked(values: Any, integers: bool) -> Any:
    # The view is for a structured array, whose mask has a bool for each field.
    if np.ascontiguousarray(np.ma.getmask(values)).view(bool).any():
        raise UnusableValueError("masked")
    return _numpy(np.asarray(values), integers)


def _tensor(tensor: Any, integers: bool) -> Any:
    if tensor.is_nested:
        raise TypeError("a nested tensor has no one shape; give its values() and its offsets()")
    if integers:
        if tensor.dtype is sys.modules["torch"].bool and tensor.numel():
            raise UnusableValueError("a bool", missing=False)
        if tensor.is_floating_point() and tensor.isnan().any():
            raise UnusableValueError("NaN")
    return tensor


def _masked_tensor(tensor: Any, integers: bool) -> Any:
    if not tensor.get_mask().to_dense().all():  # torch's mask is true where a value is present.
        raise UnusableValueError("masked")
    return _tensor(tensor.get_data().to_dense(), integers)


def columns_of(value: Any) -> list[Any] | None:
    """Return the columns of a data frame, an Arrow table or a polars struct, or else None."""
    library = library_of(value)
    if library == "polars" and getattr(value, "dtype", None) == sys.modules["polars"].Struct:
        value = value.struct.unnest()
    if library is None or not hasattr(type(value), "columns"):
        return None
    if library == "pandas":
        return [column for _, column in value.items()]
    return list(value.columns if library == "pyarrow" else value.get_columns())


def _frame(frame: Any, integers: bool) -> Any:
    columns = [unwrap(column, integers) for column in columns_of(frame) or []]
    if not columns:
        return np.empty((len(frame), 0))
    if not all(isinstance(column, np.ndarray) for column in columns):
        return list(zip(*columns, strict=True))
    stacked = np.stack(columns, axis=1)
    if stacked.dtype.kind == "f" and all(column.dtype.kind != "f" for column in columns):
        # NumPy makes floats of int64 beside uint64, which merges large integers.
        return np.stack(columns, axis=1, dtype=object).tolist()
    return stacked


def _backing_arrow_array(column: Any) -> Any:
    """Return the Arrow array of a pandas column with an ArrowDtype, or else None."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        return getattr(column, "array", column).__arrow_array__()
    return None


def _pandas(value: Any, integers: bool) -> Any:
    pd = sys.modules["pandas"]
    if value is pd.NA or value is pd.NaT:
        raise UnusableValueError(str(value))
    if isinstance(value, pd.DataFrame):
        dtypes = set(value.dtypes)
        if len(dtypes) == 1 and isinstance(only := dtypes.pop(), np.dtype) and only.kind != "O":
            # Converting the whole frame at once is much faster if it is wide.
            return _from_pandas(np.asarray(value), integers)
        return _frame(value, integers)
    if not hasattr(value, "dtype"):
        return value
    if (behind := _backing_arrow_array(value)) is not None:
        return _reject_nan(_arrow(behind, integers), integers)
    values = np.asarray(value)
    if not isinstance(value.dtype, np.dtype) and pd.isna(value).any():
        raise UnusableValueError("null")
    return _from_pandas(values, integers)


def _from_pandas(values: Any, integers: bool) -> Any:
    if values.dtype.kind in "fO" and sys.modules["pandas"].isna(values).any():
        raise UnusableValueError("null")
    cells = _numpy(values, integers)
    # The cells may be lists or arrays, which `isna` does not look into.
    return _reject_nan(cells, integers) if isinstance(cells, list) else cells


def _reject_nan(cells: Any, integers: bool) -> Any:
    """Reject NaN, which pandas (unlike NumPy) uses for a missing value and substitutes for None."""
    if not integers:  # With `integers`, any NaN has already been rejected.
        values = np.concatenate(cells, axis=None) if isinstance(cells, list) else cells
        if sys.modules["pandas"].isna(values).any():
            raise UnusableValueError("null")
    return cells


def _polars(value: Any, integers: bool) -> Any:
    pl = sys.modules["polars"]
    if isinstance(value, pl.DataFrame):
        return _frame(value, integers)
    if not isinstance(value, pl.Series):
        return value
    inner = value
    while not inner.null_count() and inner.dtype in (pl.List, pl.Array):
        lengths = inner.list.len() if inner.dtype == pl.List else inner.arr.len()
        inner = inner.filter(lengths > 0).explode()  # An empty list would explode into a null.
    if inner.null_count():
        raise UnusableValueError("null")
    if inner.dtype == pl.Struct:
        fields = _frame(inner, integers)
        if inner is value:
            return fields
    if str(inner.dtype) in ("Int128", "UInt128"):  # NumPy has no such dtypes.
        return value.to_list()
    # np.asarray would pad every string to the longest, and drop final NULs.
    return _numpy(value.to_numpy(), integers)


def _decoded(chunk: Any) -> Any:
    """Decode a dictionary or run-end encoded Arrow array, whose `null_count` can miss nulls."""
    pa = sys.modules["pyarrow"]
    if isinstance(chunk, pa.DictionaryArray):
        entries = _decoded(chunk.dictionary)
        if entries.type == "string_view":  # polars exports this type, which `take` cannot handle.
            entries = entries.cast(pa.large_string())
        return entries.take(chunk.indices)
    if isinstance(chunk, pa.RunEndEncodedArray):
        return _decoded(importlib.import_module("pyarrow.compute").run_end_decode(chunk))
    return chunk


def _has_arrow_null(chunk: Any) -> bool:
    chunk = _decoded(chunk)
    if hasattr(chunk, "storage"):  # The array has an extension type.
        return _has_arrow_null(chunk.storage)
    is_list = hasattr(chunk, "value_lengths") and not hasattr(chunk, "keys")
    return bool(chunk.null_count) or (is_list and _has_arrow_null(chunk.flatten()))


def _arrow(value: Any, integers: bool) -> Any:
    pa = sys.modules["pyarrow"]
    if isinstance(value, pa.Table | pa.RecordBatch):
        return _frame(value, integers)
    if isinstance(value, pa.Scalar):
        if (item := value.as_py()) is None:
            raise UnusableValueError("null")
        return unwrap(item, integers)
    if not isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    chunks = [_decoded(chunk) for chunk in getattr(value, "chunks", [value])]
    if any(map(_has_arrow_null, chunks)):
        raise UnusableValueError("null")
    if not chunks:
        return _numpy(np.asarray(value), integers)
    # `np.asarray` would flatten each tensor of a column of tensors.
    has_tensors = len(getattr(value.type, "shape", ())) > 1
    parts = [each.to_numpy_ndarray() if has_tensors else np.asarray(each) for each in chunks]
    return _numpy(parts[0] if len(parts) == 1 else np.concatenate(parts), integers)


def cells_of(column: Any) -> list[Any] | None:
    """Return the cells of a column of lists or objects, with None for each null.

    Return None if the value is not such a column.
    """
    if (behind := _backing_arrow_array(column)) is not None:
        column = behind
    cells: list[Any] | None = None
    if hasattr(column, "to_pylist") and hasattr(column, "type"):
        if column.type.num_fields == 1 or column.type == "null":
            cells = column.to_pylist()
    elif library_of(column) == "polars" and hasattr(column, "dtype"):
        if column.dtype.is_nested():
            cells = column.to_list()
    elif isinstance(dtype := getattr(column, "dtype", None), np.dtype) and dtype.kind == "O":
        cells = None if np.ma.is_masked(column) else np.asarray(column).tolist()
    return cells
