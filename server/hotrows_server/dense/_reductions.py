"""This module implements sum, mean, max and min over axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows_server.dense import _layout
from hotrows_server.dense._backends.kernel_args import ReduceOp
from hotrows_server.dense._operands import integer_range, is_float

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array


def extreme(dtype: np.dtype[Any], highest: bool) -> float:
    """Return the highest or the lowest value of a dtype."""
    low, high = integer_range(dtype) if dtype.kind in "bi" else (-math.inf, math.inf)
    return high if highest else low


def reduce(
    op: ReduceOp,
    x: Array,
    axis: _layout.Axes,
    keepdims: bool = False,
    *,
    dtype: np.dtype[Any] | None = None,
    allow_empty: bool = False,
) -> Array:
    """Reduce over axes. `dtype` is the result's, and must be of the same kind as the array's.

    With `allow_empty`, the max or min of no values is the op's identity instead of an error.
    """
    axes = _layout.axes(axis, x.ndim)
    if op == ReduceOp.mean and not is_float(x):
        x = x.astype(FLOAT32)
    if dtype is None:
        dtype = INT64 if op == ReduceOp.sum and not is_float(x) else x.dtype
    out = x._empty(tuple(1 if at in axes else n for at, n in enumerate(x.shape)), dtype)
    if any(x.shape[at] == 0 for at in axes):
        if op in (ReduceOp.sum, ReduceOp.mean):
            out.fill(0 if op == ReduceOp.sum else math.nan)
        elif allow_empty:
            out.fill(extreme(dtype, op == ReduceOp.min))
        else:
            raise InvalidRequest(f"shape {x.shape} has no values to take the {op.name} of")
    elif out.size:
        x._backend.kernels.reduce(op, out._view, x._view)
    if keepdims:
        return out
    shape = tuple(n for at, n in enumerate(x.shape) if at not in axes)
    return out._strided(shape, _layout.compact_strides(shape))
