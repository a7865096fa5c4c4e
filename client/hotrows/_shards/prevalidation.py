"""This module decides whether a request is surely valid, or needs a shard to validate it whole.

Each shard's part of an invalid request may be valid by itself, and an error about a part has the
wrong positions. The server alone decides what is invalid, and writes the error message.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, UINT64
from hotrows._common.planning.plan import PUT, UPDATE, Plan, row_axes
from hotrows._common.settings import Settings, largest_value
from hotrows._common.strings import Strings
from hotrows._shards.features import by_table
from hotrows._shards.layouts import Layouts
from hotrows.v1 import hotrows_pb2 as pb

_MAX_AXES = 31


def _lengths_are_valid(lengths: NDArray[Any], count: int) -> bool:
    return bool(lengths.view(UINT64).max(initial=0) <= count and lengths.sum() == count)


def _can_take_apart(plan: Plan, tables: tuple[str, ...], layouts: Layouts) -> bool:
    """Return whether the shapes and the lengths of a `Features` op are valid."""
    ids, lengths, weights = plan.ids, plan.lengths, plan.weights
    shape = (ids if lengths is None else lengths).shape
    dim, *other_dims = {layouts[table].settings.dim for table in tables}
    return (
        not other_dims
        and len(shape) == 2
        and shape[0] == len(tables)
        and (lengths is None or (ids.ndim == 1 and _lengths_are_valid(lengths, ids.size)))
        and (weights is None or weights.shape in (ids.shape, (ids.size,)))
        and (plan.values is None or plan.values.shape == (*row_axes(plan), dim))
    )


def _bags_are_valid(plan: Plan, count: int) -> bool:
    lengths, offsets, shape = plan.lengths, plan.offsets, plan.ids.shape
    weights = plan.weights
    if weights is not None and (plan.mode != pb.MODE_SUM or weights.shape not in (shape, (count,))):
        return False
    if lengths is None and offsets is None:
        return len(shape) == 2
    if len(shape) != 1:
        return False
    if offsets is None:
        assert lengths is not None
        return lengths.ndim == 1 and _lengths_are_valid(lengths, count)
    if lengths is not None or offsets.ndim != 1 or not offsets.size:
        return False
    return bool(offsets[0] == 0 and offsets[-1] == count and (offsets[1:] >= offsets[:-1]).all())


def _within(values: NDArray[Any], limit: float) -> bool:
    values = values.astype(FLOAT32, copy=False)
    return bool(-limit <= values.min(initial=0) and values.max(initial=0) <= limit)


def _write_is_valid(plan: Plan, settings: Settings, rows: int) -> bool:
    if settings.num_rows is not None and plan.missing != pb.MISSING_SKIP:
        ids = plan.ids if isinstance(plan.ids, np.ndarray) else np.empty(0, UINT64)
        beyond = ids.view(UINT64) >= settings.num_rows
        if beyond.any() and (ids[beyond].view(np.int64) != plan.padding_id).any():
            return False
    if plan.kind not in (PUT, UPDATE):
        return True
    assert plan.values is not None
    if plan.values.shape not in ((*row_axes(plan), settings.dim), (rows, settings.dim)):
        return False
    limit = largest_value(settings.dtype if plan.kind == PUT else "float32")
    return _within(plan.values, limit) and (plan.weights is None or _within(plan.weights, limit))


def surely_valid(plans: list[Plan], layouts: Layouts, limit: int) -> bool:
    """Return True if the request is valid and within `limit` bytes, and False if in doubt."""
    if not all(_can_take_apart(plan, plan.tables, layouts) for plan in plans if plan.tables):
        return False
    size = 0
    for plan, _, _ in by_table(plans):
        settings, ids = layouts[plan.table].settings, plan.ids
        string_keys, count = settings.key_type == "string", math.prod(ids.shape)
        if ((type(ids) is Strings) != string_keys and count) or len(ids.shape) > _MAX_AXES:
            return False
        if plan.padding_id is not None and isinstance(plan.padding_id, bytes) != string_keys:
            return False
        rows = count
        if plan.mode is not None:
            if not _bags_are_valid(plan, count):
                return False
            rows = row_axes(plan)[0]
        elif not count and math.prod(filter(None, ids.shape)) > limit:
            return False
        if plan.kind >= PUT and not _write_is_valid(plan, settings, rows):
            return False
        # This is an upper bound on the size of both the request and its reply.
        size += 12 * count + (8 + 4 * settings.dim) * rows
        size += len(ids.fields) if type(ids) is Strings else 0
    return size <= limit
