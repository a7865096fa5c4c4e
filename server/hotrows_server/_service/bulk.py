"""This module implements Load and Scan, which move the rows of a whole table in chunks."""

import math
from collections.abc import Generator
from typing import Any, cast

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.chunks import Chunk, LoadRows, ScanHeader
from hotrows._common.dtypes import CODES, FLOATS, INT64, UINT64
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._service.retry import retry_if_stale
from hotrows_server._store import Store
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.draft import Draft
from hotrows_server._store.scan import TableCopy

_KEY_DTYPES: dict[int, np.dtype[Any]] = {pb.DTYPE_INT64: INT64, pb.DTYPE_UINT64: UINT64}


def run_load_step(draft: Draft, step: pb.LoadRequest | LoadRows) -> pb.LoadReply:
    """Apply one step of a load to its draft."""
    return draft.add(*step) if isinstance(step, LoadRows) else draft.step(step)


def answer_load_step(draft: Draft, message: bytes) -> pb.LoadReply:
    """Apply a serialised LoadRequest. An invalid step discards the table or model being loaded."""
    try:
        request = pb.LoadRequest.FromString(message)
        step = _decode_rows(request.rows) if request.HasField("rows") else request
        return run_load_step(draft, step)
    except DecodeError:
        draft.discard()
        raise InvalidRequest("malformed message: it is not a LoadRequest") from None
    except InvalidRequest:
        draft.discard()
        raise


def _decode_rows(rows: pb.LoadRequest.Rows) -> LoadRows:
    state = _decode_array("state", rows.state, FLOATS) if rows.HasField("state") else None
    keys: NDArray[Any] | Strings | None = None
    if rows.keys.strings or rows.keys.dtype == pb.DTYPE_STRING:
        keys = Strings((len(rows.keys.strings),), rows.keys.SerializeToString())
    elif rows.HasField("keys"):
        keys = _decode_array("keys", rows.keys, _KEY_DTYPES)
    return LoadRows(keys, _decode_array("rows", rows.rows, FLOATS), state)


def _decode_array(what: str, tensor: pb.Tensor, dtypes: dict[int, np.dtype[Any]]) -> NDArray[Any]:
    if (dtype := dtypes.get(tensor.dtype)) is None or tensor.ints or tensor.floats:
        kinds = " or ".join(map(pb.DType.Name, dtypes))
        raise InvalidRequest(f"{what} must be given in `data`, as {kinds}")
    data = tensor.data
    shape = tuple(tensor.shape) or (len(data) // dtype.itemsize,)
    in_range = len(shape) <= 2 and all(0 <= extent < 2**31 for extent in shape)
    if not in_range or math.prod(shape) * dtype.itemsize != len(data):
        raise InvalidRequest(f"{what} of shape {shape[:3]} do not match their {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape)


def start_scan(store: Store, request: pb.ScanRequest, cancellation: Cancellation) -> TableCopy:
    """Copy a table to the host, so that a caller who reads the scan slowly delays no write."""
    return retry_if_stale(TableCopy, store.catalog, request.table, request.state, cancellation)


def scan_replies(copy: TableCopy) -> Generator[bytes, None, None]:
    for number, chunk in enumerate(copy.chunks()):
        yield _encode_scan_reply(copy.header, chunk, number == 0)


def _encode_scan_reply(header: ScanHeader, chunk: Chunk, first: bool) -> bytes:
    """Return a serialised ScanReply. Only the first reply of a scan has the table's settings."""
    assert isinstance(header.version, int)
    reply = pb.ScanReply(version=header.version, num_rows=header.num_rows)
    if first:
        reply.settings.CopyFrom(header.settings.to_proto())
        reply.steps, reply.stamp = header.steps, header.stamp
    for tensor, array in zip((reply.keys, reply.rows, reply.state), chunk, strict=True):
        if array is not None:
            _fill_tensor(tensor, array)
    return reply.SerializeToString()


def _fill_tensor(tensor: pb.Tensor, array: NDArray[Any]) -> None:
    tensor.shape.extend(array.shape)
    if array.dtype == object:
        tensor.dtype = pb.DTYPE_STRING
        tensor.strings.extend(array.tolist())
    else:
        tensor.dtype, tensor.data = cast("pb.DType", CODES[array.dtype]), array.tobytes()
