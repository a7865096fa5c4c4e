"""The dtypes that travel, and their numbers in the proto."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from hotrows._errors import InvalidRequest, brief
from hotrows.v1 import hotrows_pb2 as pb

FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)

FLOATS: dict[int, np.dtype[Any]] = {
    pb.DTYPE_FLOAT32: FLOAT32,
    pb.DTYPE_FLOAT16: np.dtype(np.float16),
    pb.DTYPE_BFLOAT16: np.dtype(ml_dtypes.bfloat16),
}
CODES: dict[np.dtype[Any], int] = {
    **{dtype: code for code, dtype in FLOATS.items()},
    INT64: pb.DTYPE_INT64,
    UINT64: pb.DTYPE_UINT64,
}
FLOAT_CODES: dict[object, int] = {dtype.name: code for code, dtype in FLOATS.items()}


def largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def float_code(dtype: DTypeLike) -> int:
    """Return the number of a dtype that rows can have, given by name or as NumPy's."""
    try:
        return FLOAT_CODES[dtype if isinstance(dtype, str) else np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError):
        raise InvalidRequest(
            f"dtype must be 'float32', 'float16' or 'bfloat16', not {brief(dtype)}"
        ) from None
