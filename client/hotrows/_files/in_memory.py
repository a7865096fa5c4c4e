"""This module loads rows and keys from arrays and lists in memory."""

from collections.abc import KeysView
from typing import Any

import numpy as np

from hotrows._common import arrays
from hotrows._common.errors import InvalidRequest
from hotrows._common.missing_values import KEYS, ROWS, complete, not_an_array_error
from hotrows._files.infer.single_array import open_single_array
from hotrows._files.source import ReadOptions, Source
from hotrows._files.tensors import SourceTensor, array_tensor

NAME = "the array"


def _is_array(value: Any) -> bool:
    """Return whether the value is a NumPy, torch or CuPy array, which can be read in slices."""
    is_cupy = hasattr(value, "get") and hasattr(value, "__cuda_array_interface__")
    return isinstance(value, np.ndarray) or hasattr(value, "is_floating_point") or is_cupy


def reject_indexed_series(value: Any) -> None:
    """Reject a pandas Series with a meaningful index, because loading it would drop that index."""
    if hasattr(value, "iloc") and not hasattr(value, "columns"):
        index = value.index
        if index.name is not None or not np.array_equal(index, np.arange(len(index))):
            raise InvalidRequest(
                "the index of a Series may be its keys or old row numbers; pass "
                "keys=series.index, or load series.to_numpy() for a dense table"
            )


def open_array(value: Any, options: ReadOptions) -> Source:
    # Converting a data frame to one array would turn its ids into values.
    if hasattr(value, "columns"):
        raise InvalidRequest(
            "a data frame does not say which columns are the rows; "
            "pass frame[columns].to_numpy(), and the keys as keys="
        )
    rows: Any = value if value is None else complete("the rows", value, ROWS)
    try:
        array = rows if _is_array(rows) else np.asarray(rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise not_an_array_error("the rows", error) from None
    if not array.ndim:
        raise InvalidRequest(
            f"a source must be a path or an array [rows, dim], not {type(value).__name__}"
        )
    if array.shape == (0,) and options.dim and not getattr(array.dtype, "names", None):
        array = array.reshape(0, options.dim)
    # The caller built this array as the rows, so unlike a file it is not checked for a column of
    # ids.
    return open_single_array(NAME, "array", array_tensor(array), options, reject_id_column=False)


def key_tensor(keys: Any, options: ReadOptions) -> SourceTensor:
    try:
        keys = complete("keys", list(keys) if isinstance(keys, KeysView) else keys, KEYS)
    except InvalidRequest as error:
        if error.position is None:
            raise
        raise error._with(f"row {error.position} (from 0) has no key: {error._problem}") from None
    if _is_array(keys) and str(keys.dtype) != "object":
        return array_tensor(keys)
    # Another library's array, such as a pandas Series, already has one dtype for all its keys.
    if getattr(getattr(keys, "dtype", None), "kind", "O") != "O":
        return array_tensor(np.asarray(keys))
    if isinstance(keys, range):
        keys = list(keys)
    try:
        objects = np.asarray(keys, dtype=object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise not_an_array_error("keys", error) from None
    if not objects.ndim:
        raise InvalidRequest(
            f"keys must be a list, an array or the path of a .npy, not {type(keys).__name__}"
        )
    if not objects.size:
        usual = options.live_key_type or "int64"
        return array_tensor(objects if usual == "string" else objects.astype(usual))
    if isinstance(objects.flat[0], str | bytes):
        return array_tensor(objects)
    numbers = arrays.integers("keys", objects.tolist(), np.asarray)
    if options.key_type and objects.min() < 0 and objects.max() >= 2**63:
        # Convert by way of text, because -1 and 2**64 - 1 have the same 64 bits.
        return array_tensor(objects.astype(str))
    return array_tensor(numbers.view(np.int64) if int(numbers.max()) < 2**63 else numbers)
