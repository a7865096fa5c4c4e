"""This module maps the supported dtypes to and from their codes in the proto."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows.v1 import hotrows_pb2 as pb

FLOAT32 = np.dtype(np.float32)
BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)

FLOATS: dict[int, np.dtype[Any]] = {
    pb.DTYPE_FLOAT32: FLOAT32,
    pb.DTYPE_FLOAT16: np.dtype(np.float16),
    pb.DTYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
}
# The dtypes that a dense array can have.
DENSE: dict[int, np.dtype[Any]] = {
    **FLOATS,
    pb.DTYPE_INT32: INT32,
    pb.DTYPE_INT64: INT64,
    pb.DTYPE_BOOL: BOOL,
}
CODES: dict[np.dtype[Any], int] = {
    **{dtype: code for code, dtype in DENSE.items()},
    UINT64: pb.DTYPE_UINT64,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}
FLOAT_DTYPES = frozenset(FLOATS.values())
DENSE_DTYPES = frozenset(DENSE.values())
DENSE_CODES: dict[object, int] = {dtype.name: code for code, dtype in DENSE.items()}
FLOAT_CODES: dict[object, int] = {dtype.name: code for code, dtype in FLOATS.items()}
TABLE_CODES: dict[object, int] = {**FLOAT_CODES, "int8": pb.DTYPE_INT8}


def largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def _code(dtype: DTypeLike, codes: dict[object, int]) -> int:
    try:
        return codes[dtype if isinstance(dtype, str) else np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError):
        *others, last = map(repr, codes)
        raise InvalidRequest(
            f"dtype must be {', '.join(others)} or {last}, not {brief(dtype)}"
        ) from None


def float_code(dtype: DTypeLike) -> int:
    """Return the proto's code for a dtype that rows can be read in."""
    return _code(dtype, FLOAT_CODES)


def table_code(dtype: DTypeLike) -> int:
    """Return the proto's code for a dtype that a table can store."""
    return _code(dtype, TABLE_CODES)


def dense_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the NumPy dtype for a name or dtype, if dense arrays support it."""
    return DENSE[_code(dtype, DENSE_CODES)]
