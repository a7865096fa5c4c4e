"""This module implements ScatterND. There is no scatter kernel, so the host makes it a gather."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import INT64
from hotrows_server._native import check_cancelled
from hotrows_server.dense import _take
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp
from hotrows_server.dense._elementwise import same_type
from hotrows_server.dense._onnx.arithmetic import div_rem, floats_to_float32
from hotrows_server.dense._onnx.registry import HostInts, op
from hotrows_server.dense._onnx.shapes import concat
from hotrows_server.dense._operands import as_dtype, operand

_Targets = NDArray[np.int64]
_REDUCTIONS = {"add": MapOp.add, "mul": MapOp.multiply, "max": MapOp.maximum, "min": MapOp.minimum}


def _segment_reduce(function: MapOp, targets: _Targets, values: Array) -> Array:
    """Reduce each run of rows with the same target to one row. This overwrites `values`."""
    # This is a segmented scan: each pass doubles the number of earlier rows that a row includes.
    reach = 1
    while (shared := targets[reach:] == targets[:-reach]).any():
        both = same_type(function, values[:-reach], values[reach:])
        values[reach:] = select(values._colocate(shared[:, None]), both, values[reach:])
        reach *= 2
    return values.take(np.flatnonzero(np.diff(targets, append=-1)), 0)


def _segment_means(targets: _Targets, values: Array, counts: _Targets) -> Array:
    """Return the mean of each run of rows. The mean of integers is rounded down."""
    sizes = as_dtype(values._colocate(counts[:, None]), values.dtype)
    if values.dtype.kind != "i":
        return same_type(MapOp.divide, _segment_reduce(MapOp.add, targets, values), sizes)
    # The sum of the values may overflow, but the sums of their quotients and remainders do not.
    parts = div_rem(as_dtype(values, INT64), values._colocate(np.repeat(counts, counts)[:, None]))
    quotients, remainders = (_segment_reduce(MapOp.add, targets, each) for each in parts)
    carried, rest = div_rem(remainders, as_dtype(sizes, INT64))
    means: Array = quotients + carried - (rest < 0).astype(INT64)
    return means


def _stable_order(targets: _Targets, extent: int) -> _Targets:
    """Do a stable argsort, 16 bits at a time. One sort of int64 cannot be stopped for seconds."""
    order = np.arange(len(targets))
    for shift in range(0, extent.bit_length(), 16):
        check_cancelled()
        digits = (targets >> shift).astype(np.uint16)[order]
        check_cancelled()
        order = order[np.argsort(digits, kind="stable")]
    return order


def _reduced(
    reduction: str, rows: Array, targets: _Targets, updates: Array
) -> tuple[_Targets, Array]:
    """Return the distinct targets, and the reduction of each one's existing row and its updates."""
    distinct, counts = np.unique(targets, return_counts=True)
    targets = np.concatenate([distinct, targets])
    order = _stable_order(targets, len(rows))
    values = concat(rows.take(distinct, 0), updates, axis=0).take(order, 0)
    values = floats_to_float32(values)
    if reduction == "mean":
        values = _segment_means(targets[order], values, counts + 1)
    else:
        values = _segment_reduce(_REDUCTIONS[reduction], targets[order], values)
    return distinct, as_dtype(values, rows.dtype)


def _replaced(rows: Array, targets: _Targets, updates: Array) -> Array:
    """Return the rows with the targets replaced. If a target repeats, its last update wins."""
    sources, kernels = rows._empty((len(rows),), INT64), rows._backend.kernels
    host = np.empty(0, INT64)
    if not rows._backend.is_dry_run:  # A dry run reads no values, and its shapes may be huge.
        host = np.arange(len(rows), dtype=INT64)
        np.maximum.at(host, targets, np.arange(len(rows), len(rows) + len(targets)))
    kernels.upload(sources._view, host.ctypes.data)
    return _take.take_checked(concat(rows, updates, axis=0), sources, 0)


@op("ScatterND")
def _scatter_nd(
    x: Array,
    indices: HostInts,
    updates: Array,
    *,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> Array:
    if not indices.ndim or (depth := indices.shape[-1]) > x.ndim:
        raise InvalidRequest(f"indices of shape {indices.shape} do not suit shape {x.shape}")
    if updates.shape != (wanted := indices.shape[:-1] + x.shape[depth:]):
        raise InvalidRequest(f"the updates must have shape {wanted}, not {updates.shape}")
    updates = operand(x, updates)
    if not (updates.size or indices.size):
        return x
    # Indices with zero columns take no memory however many rows they have. Allocating here makes a
    # dry run count the targets before the host allocates them.
    count = len(x._empty((math.prod(indices.shape[:-1]),), INT64))
    targets = np.zeros(count, INT64)
    for at, extent in enumerate(x.shape[:depth]):
        targets = targets * extent + _take.host_indices(indices[..., at].reshape(-1), extent)
    if not x.size:
        return x
    width = math.prod(x.shape[depth:])
    rows, updates = x.reshape(-1, width), updates.reshape(-1, width)
    if reduction != "none":
        targets, updates = _reduced(reduction, rows, targets, updates)
    return _replaced(rows, targets, updates).reshape(x.shape)
