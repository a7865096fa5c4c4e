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
from hotrows._shards.layouts import Layouts
from hotrows.v1 import hotrows_pb2 as pb

_MAX_AXES = 31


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
        bounded = lengths.ndim == 1 and lengths.view(UINT64).max(initial=0) <= count
        return bool(bounded and lengths.sum() == count)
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
    size = 0
    for plan in plans:
        settings, ids = layouts[plan.table].settings, plan.ids
        string_keys, count = settings.key_type == "string", math.prod(ids.shape)
        if ((type(ids) is Strings) != string_keys and count) or len(ids.shape) > _MAX_AXES:
            return False
        rows = count
        if plan.mode is not None:
            padding = plan.padding_id
            if padding is not None and isinstance(padding, bytes) != string_keys:
                return False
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
