"""This module implements `take`, which gathers along an axis, and its gradient."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.arrays import integers, to_host
from hotrows._common.dtypes import INT64
from hotrows_server.dense import _operands
from hotrows_server.dense._layout import BadIndex, Shape

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array


def is_index_array(key: Any) -> bool:
    return isinstance(key, list | range) or (hasattr(key, "shape") and not np.isscalar(key))


def host_indices(indices: Any, extent: int) -> NDArray[np.int64]:
    """Validate indices on the host, and return them with negative ones made non-negative."""
    if getattr(getattr(indices, "dtype", None), "kind", "") == "b":
        raise BadIndex("indices must be integers, not bool; for a mask, use dense.where")
    given = integers("indices", indices, to_host)
    if (outside := (given >= extent) | (given < -extent)).any():
        at = int(outside.argmax())
        raise BadIndex(
            f"index {given.flat[at]} at position {at} is out of range for {extent} rows",
            position=at,
        )
    plain: NDArray[np.int64] = given.astype(INT64)
    plain[plain < 0] += extent
    return plain


def _device_indices(x: Array, indices: Any, extent: int) -> Array:
    if isinstance(indices, type(x)) and indices.dtype.kind == "i" and indices.size:
        checked = _operands.as_dtype(x._colocate(indices), INT64)
        if int(checked.min()) >= 0 and int(checked.max()) < extent:
            return checked.compact()
    return x._colocate(host_indices(indices, extent))


def _as_3d(shape: Shape, axis: int, rows: int) -> Shape:
    return math.prod(shape[:axis]), rows, math.prod(shape[axis + 1 :])


def take(x: Array, indices: Any, axis: int) -> Array:
    return take_checked(x, _device_indices(x, indices, x.shape[axis]), axis)


def take_checked(x: Array, checked: Array, axis: int) -> Array:
    """Gather by int64 indices that are on the array's backend and are known to be in range."""
    out = x._empty((*x.shape[:axis], *checked.shape, *x.shape[axis + 1 :]), x.dtype)
    if out.size:
        rows = x.compact().reshape(_as_3d(x.shape, axis, x.shape[axis]))
        picked = out.reshape(_as_3d(x.shape, axis, checked.size))
        x._backend.kernels.rows(picked._view, rows._view, checked.compact()._view, None)
    return out


def take_gradient(taken: Array, indices: NDArray[np.int64], axis: int, shape: Shape) -> Array:
    """Scatter-add rows to the positions that `take` read, in index order and without atomics."""
    out = taken._empty(shape, taken.dtype)
    if out.size:
        flat = indices.reshape(-1)
        order = taken._colocate(np.argsort(flat, kind="stable"))
        ends = taken._colocate(np.cumsum(np.bincount(flat + 1, minlength=shape[axis] + 1)))
        rows = taken.compact().reshape(_as_3d(shape, axis, flat.size))
        sums = out.reshape(_as_3d(shape, axis, shape[axis]))
        taken._backend.kernels.rows(sums._view, rows._view, order._view, ends._view)
    return out
