"""A read on a lane. Its rows are received where the caller will have them."""

import math
import socket
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, FLOATS
from hotrows._common.errors import Error
from hotrows._common.planning.output_array import check_out_shape
from hotrows._common.planning.plan import Plan, row_axes
from hotrows._common.results import ReadResult
from hotrows._wire.error_codec import parse_error
from hotrows._wire.lane_frames import DONE, ERROR, HAS_FOUND, REPLY_HEAD
from hotrows._wire.lane_socket import Steps, ask, fill, receive_now

_HEAD_BYTES = REPLY_HEAD.size
_ONE_DIM = struct.Struct("<I").unpack_from
_ALIGNMENT = 16


def _flat_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _lay_out(
    plans: list[Plan], dims: tuple[int, ...], version: int
) -> tuple[list[ReadResult], list[Any]]:
    """Return results that are yet to be filled, and their memory in the order of the reply."""
    layouts = []
    total, together = 0, True
    for plan, dim in zip(plans, dims, strict=True):
        shape, dtype = (*row_axes(plan), dim & ~HAS_FOUND), FLOATS.get(plan.dtype, FLOAT32)
        if plan.out is not None:
            check_out_shape(plan.out, shape)
        together = together and plan.out is None and not total % _ALIGNMENT
        layouts.append((plan, shape, dtype, total, dim >= HAS_FOUND))
        total += math.prod(shape) * dtype.itemsize
    # One block for all, since malloc would give many small ones back to the system each time.
    pieces: list[Any] = [np.empty(total, np.uint8)] if together else []
    results, founds = [], []
    for plan, shape, dtype, at, has_found in layouts:
        if together:
            rows: NDArray[Any] = np.ndarray(shape, dtype, pieces[0], at)
        else:
            rows = np.empty(shape, dtype) if plan.out is None else plan.out
            pieces.append(_flat_bytes(rows))
        found = None
        if has_found:
            founds.append(found := np.empty(math.prod(plan.ids.shape), np.bool_))
        results.append(ReadResult(rows, found, version, plan.ids.shape))
    return results, pieces + founds


def read(
    lane: socket.socket, request: bytes, plans: list[Plan]
) -> Steps[list[ReadResult] | Error | None]:
    """Return the results, or the server's refusal, or None if they are too large for a lane."""
    dims_end = _HEAD_BYTES + 4 * len(plans)
    start = yield from ask(lane, request, _HEAD_BYTES, dims_end)
    size, answer, _, _, version = REPLY_HEAD.unpack_from(start)
    end = _HEAD_BYTES + size
    if (short := (dims_end if answer == DONE else end) - len(start)) > 0:
        yield from fill(lane, [rest := bytearray(short)])
        start += rest
    if answer != DONE:
        return parse_error(bytes(start[_HEAD_BYTES:])) if answer == ERROR else None

    # The usual read has fewer steps of its own: they show in a small one's latency.
    if len(plans) == 1 and (dim := _ONE_DIM(start, _HEAD_BYTES)[0]) < HAS_FOUND:
        plan = plans[0]
        if plan.out is None and FLOATS.get(plan.dtype, FLOAT32) is FLOAT32:
            rows = np.empty((*row_axes(plan), dim), FLOAT32)
            if rows.nbytes == end - dims_end:
                if rows.size and (count := receive_now(lane, rows)) < rows.nbytes:
                    yield from fill(lane, [_flat_bytes(rows)[count:]])
                return [ReadResult(rows, None, version, plan.ids.shape)]

    dims = struct.unpack_from(f"<{len(plans)}I", start, _HEAD_BYTES)
    results, pieces = _lay_out(plans, dims, version)
    if sum(map(len, pieces)) != end - dims_end:
        raise OSError("the reply does not match its request")
    yield from fill(lane, pieces)
    return results
