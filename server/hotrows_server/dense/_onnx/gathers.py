"""This module implements ONNX's gather ops."""

import math

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import INT64
from hotrows_server.dense import _layout, _take
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._errors import raise_if_any
from hotrows_server.dense._onnx.generators import iota
from hotrows_server.dense._onnx.registry import Indices, op
from hotrows_server.dense._operands import as_dtype


def _checked_indices(x: Array, indices: Indices, extent: int) -> Array:
    """Return the indices on the backend of `x`, non-negative and in range.

    Indices on a device are clamped as well as checked, because the check may be deferred until
    after the kernel has used them.
    """
    if not isinstance(indices, Array):
        return x._colocate(_take.host_indices(indices, extent))
    given = as_dtype(indices, INT64)
    if not given.size:
        return given
    if not extent:
        raise InvalidRequest("there are indices, but no rows to pick from")
    plain = select(given < 0, given + extent, given)
    clamped: Array = plain.maximum(0).minimum(extent - 1)
    raise_if_any(clamped != plain, InvalidRequest(f"an index is out of range for {extent} rows"))
    return clamped


def gathered(x: Array, indices: Array, axis: int) -> Array:
    """Gather by indices that are in range. A transposed array is read in place, without a copy."""
    order = sorted(range(x.ndim), key=lambda each: -x._view[4][each])
    if _layout.is_compact(*x._view[3:]) or not _layout.is_compact(*x._view[3:], tuple(order)):
        return _take.take_checked(x, indices, axis)
    at, added = order.index(axis), indices.ndim - 1
    picked = _take.take_checked(x.permute(order), indices, at)
    out_axes = [each + added if each > axis else each for each in order]
    out_axes[at : at + 1] = range(axis, axis + indices.ndim)
    return picked.permute(sorted(range(len(out_axes)), key=out_axes.__getitem__))


@op("Gather")
def _gather(x: Array, indices: Indices, *, axis: int = 0) -> Array:
    along = _layout.axis(axis, x.ndim)
    if not isinstance(indices, Array) and indices.size == 1:
        index = _take.host_indices(indices, x.shape[along]).item()
        return x._slice((*[slice(None)] * along, index, *[None] * indices.ndim))
    return gathered(x, _checked_indices(x, indices, x.shape[along]), along)


@op("GatherElements")
def _gather_elements(x: Array, indices: Indices, *, axis: int = 0) -> Array:
    along, shape = _layout.axis(axis, x.ndim), indices.shape
    if len(shape) != x.ndim or any(n > x.shape[at] for at, n in enumerate(shape) if at != along):
        raise InvalidRequest(f"indices of shape {shape} do not fit in shape {x.shape}")
    strides = _layout.compact_strides(x.shape)
    flat = _checked_indices(x, indices, x.shape[along]) * strides[along]
    for at, extent in enumerate(shape):
        if at != along and extent > 1:
            flat = flat + (iota(x, extent) * strides[at])[(..., *[None] * (x.ndim - 1 - at))]
    return gathered(x.reshape(x.size), flat, 0)


@op("GatherND")
def _gather_nd(x: Array, indices: Indices, *, batch_dims: int = 0) -> Array:
    shape, batch = indices.shape, x.shape[:batch_dims]
    if not (
        0 <= batch_dims < len(shape)
        and shape[:batch_dims] == batch
        and 1 <= shape[-1] <= x.ndim - batch_dims
    ):
        raise InvalidRequest(
            f"indices of shape {shape} do not suit shape {x.shape} with batch_dims {batch_dims}"
        )
    end = batch_dims + shape[-1]
    extents = x.shape[batch_dims:end]
    axes = list(enumerate(zip(extents, _layout.compact_strides(extents), strict=True)))
    if isinstance(indices, Array):
        first, *others = (
            _checked_indices(x, indices[..., at], extent) * stride for at, (extent, stride) in axes
        )
        flat = sum(others, first)
    else:
        parts = (_take.host_indices(indices[..., at], n) * stride for at, (n, stride) in axes)
        flat = x._colocate(np.asarray(sum(parts), INT64))
    if batch:
        starts = iota(x, math.prod(batch)) * math.prod(extents)
        flat = flat + starts.reshape(batch + (1,) * (flat.ndim - batch_dims))
    return gathered(x.reshape((math.prod(x.shape[:end]), *x.shape[end:])), flat, 0)
