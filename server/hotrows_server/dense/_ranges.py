"""Finds the values that a conversion to another dtype would change beyond rounding a float."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hotrows._common.arrays import to_host
from hotrows._common.dtypes import BOOL


def overflowing_values(values: Any, dtype: np.dtype[Any]) -> Any:
    """Return the finite values of a NumPy or CuPy array that become infinite in a float dtype."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    # Values round to infinity from halfway between the largest one and the next power of two.
    limit = np.float64(2.0**info.maxexp * (1 - 2.0 ** -(info.nmant + 2)))
    sizes = abs(values.astype(np.float64) if values.dtype.kind in "iu" else values)
    return values[(sizes >= limit) & (sizes < np.inf)]


def inexact_integers(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the integers of a NumPy or CuPy array that a dtype cannot hold exactly."""
    if dtype == BOOL:
        low, high = 0, 1
    elif dtype.kind == "i":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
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
