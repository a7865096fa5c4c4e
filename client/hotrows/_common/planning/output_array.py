"""This module checks the array that a caller passes as `out=`."""

from typing import Any

import numpy as np

from hotrows._common.arrays import Array
from hotrows._common.dtypes import FLOAT32, FLOATS
from hotrows._common.errors import InvalidRequest


def checked_out(out: Any, ids: Any, dtype: int) -> Array:
    """Check everything about `out` that does not depend on the table.

    The array is never converted, because the rows would then be written to a copy.
    """
    on_gpu = hasattr(ids, "__cuda_array_interface__")
    if not isinstance(out, type(ids) if on_gpu else np.ndarray):
        wanted = "a CuPy array, since the ids are on the GPU" if on_gpu else "a NumPy array"
        raise InvalidRequest(f"out must be {wanted}, not {_kind(out)}")
    if on_gpu and out.size and out.device != ids.device:
        raise InvalidRequest("out is on another GPU than the ids")
    if out.dtype != (rows := FLOATS.get(dtype, FLOAT32)):
        raise InvalidRequest(f"out has dtype {out.dtype}, but the rows are read as {rows}")
    if not out.flags.c_contiguous:
        raise InvalidRequest("out must be contiguous, in row-major order")
    if not on_gpu and not (out.flags.writeable and out.flags.aligned):
        raise InvalidRequest("out must be writable, and aligned to its dtype")
    if type(out) is not np.ndarray and not on_gpu and np.ma.is_masked(out):
        raise InvalidRequest("out has a mask, which would hide some of the rows that are read")
    return out if on_gpu else np.asarray(out)


def check_out_shape(out: Array, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise InvalidRequest(f"out has shape {out.shape}, but the rows have shape {shape}")


def _kind(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix(
        "builtins."
    )
