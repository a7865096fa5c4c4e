"""This module allocates the arrays into which a lane receives the results of a read.

`write_rows` in native/wire/reply_writer.h describes the reply.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, FLOATS
from hotrows._common.planning.plan import LOOKUP, Plan, check_out_shape, row_axes
from hotrows._common.results import ReadResult
from hotrows.v1 import hotrows_pb2 as pb

DIM_BYTES = 4  # The reply starts with this many bytes for each op.
_HAS_FOUND = 1 << 31  # This bit of an op's dim says that the reply has `found` flags for the op.
_ALIGNMENT = 16
_DTYPES = FLOATS | {pb.DTYPE_UNSPECIFIED: FLOAT32}
_ITEM_BYTES = {code: dtype.itemsize for code, dtype in _DTYPES.items()}


def expected_bytes(plans: list[Plan], dims: Mapping[str, int]) -> int:
    """Estimate the size of a read's rows, from the dims that `dims_of` gave for earlier reads."""
    total = 0
    for plan in plans:
        if plan.mode is None:
            rows = plan.ids.size
        else:
            rows = math.prod(row_axes(plan)) if plan.ids.shape else 0
        total += rows * dims.get(plan.table, 0) * _ITEM_BYTES[plan.dtype]
    return total


def dims_of(plans: list[Plan], results: list[ReadResult]) -> dict[str, int]:
    return {plan.table: each.rows.shape[-1] for plan, each in zip(plans, results, strict=True)}


def _are_alike(plans: list[Plan]) -> bool:
    """Return whether all the plans are lookups without `out`, of one shape and one dtype."""
    shape, dtype = plans[0].ids.shape, plans[0].dtype
    for plan in plans:
        if plan.kind != LOOKUP or plan.out is not None:
            return False
        if plan.ids.shape != shape or plan.dtype != dtype:
            return False
    return True


def allocate_results(
    plans: list[Plan], start: bytes, version: int
) -> tuple[list[ReadResult], list[NDArray[Any]]]:
    """Return empty results, and the contiguous arrays that the rest of the reply fills, in order.

    `start` is the start of the reply, which has the dim of each op.
    """
    # The common case, one result, takes a shorter path to keep its latency low.
    if len(plans) == 1 and (dim := int.from_bytes(start, "little")) < _HAS_FOUND:
        plan = plans[0]
        if plan.out is None:
            rows = np.empty((*row_axes(plan), dim), _DTYPES[plan.dtype])
            return [ReadResult(rows, None, version, plan.ids.shape)], [rows]

    # A model's many tables usually give results of one shape, which can be the rows of one array.
    if plans and start == start[:DIM_BYTES] * len(plans) and _are_alike(plans):
        first, dim = plans[0], int.from_bytes(start[:DIM_BYTES], "little")
        if dim < _HAS_FOUND:
            ids_shape = first.ids.shape
            block = np.empty((len(plans), *ids_shape, dim), _DTYPES[first.dtype])
            return [ReadResult(rows, None, version, ids_shape) for rows in block], [block]

    layouts = []
    total, together = 0, True
    for plan, dim in zip(plans, struct.unpack(f"<{len(plans)}I", start), strict=True):
        shape, dtype = (*row_axes(plan), dim & ~_HAS_FOUND), _DTYPES[plan.dtype]
        if plan.out is not None:
            check_out_shape(plan.out, shape)
        together = together and plan.out is None and not total % _ALIGNMENT
        layouts.append((plan, shape, dtype, total, dim >= _HAS_FOUND))
        total += math.prod(shape) * dtype.itemsize
    # Allocate one block, because malloc would return many small ones to the system after each read.
    arrays: list[NDArray[Any]] = [np.empty(total, np.uint8)] if together else []
    results, founds = [], []
    for plan, shape, dtype, at, has_found in layouts:
        if together:
            rows = np.ndarray(shape, dtype, arrays[0], at)
        else:
            arrays.append(rows := np.empty(shape, dtype) if plan.out is None else plan.out)
        found = None
        if has_found:
            founds.append(found := np.empty(math.prod(plan.ids.shape), np.bool_))
        results.append(ReadResult(rows, found, version, plan.ids.shape))
    return results, arrays + founds
