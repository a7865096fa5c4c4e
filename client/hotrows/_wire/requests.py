"""Writes the stream's requests, by the field numbers of proto/hotrows/v1/hotrows.proto.

The generated classes would copy each tensor twice more.
"""

import functools
import math
import struct
import time
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import CODES
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import DELETE, LOOKUP, POOL, PUT, UPDATE, Plan
from hotrows._common.planning.search import SearchPlan
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb

# A message in parts, which are joined once, at the end.
Parts = list[bytes | memoryview]

READ, WRITE, RUN_MODEL = 3, 4, 5  # The fields of a StreamRequest.

_SMALL = [bytes([value]) for value in range(128)]
_DOUBLE = struct.Struct("<Bd").pack  # A tag and its value.
_ENVELOPE = struct.Struct("<BdB").pack
_RETRY = struct.Struct("<BBBQBdBQ").pack
_DIGEST = struct.Struct("<BQ").pack
_OP_FIELDS = {LOOKUP: 1, POOL: 2, PUT: 1, UPDATE: 2, DELETE: 3}
_COPY_UP_TO = 16_384  # Bytes. Copying fewer is quicker than making a view.


class FirstAttempt(NamedTuple):
    """What a server needs to tell whether it would remember the write."""

    epoch: int  # Of the server that it was first sent to.
    since: float  # On `time.monotonic`.
    version: int  # That the server had reached before, or 0.


@functools.lru_cache(maxsize=4096)
def _varint(value: int) -> bytes:
    if value < 128:
        return _SMALL[value]
    return bytes((value & 127 | 128,)) + _varint(value >> 7)


def _head(field: int, size: int) -> bytes:
    return _SMALL[field << 3 | 2] + _varint(size)


def _axes(shape: tuple[int, ...]) -> bytes:
    return b"".join(b"\x10" + _varint(extent) for extent in shape)


def _tensor_head(field: int, dtype: np.dtype[Any], shape: tuple[int, ...], pad: int = 0) -> bytes:
    size = math.prod(shape) * dtype.itemsize
    padding = _head(15, pad) + bytes(pad) if pad else b""
    head = b"\x08" + _SMALL[CODES[dtype]] + _axes(shape) + padding + _head(3, size)
    return _head(field, len(head) + size) + head


def _data(array: NDArray[Any]) -> bytes | memoryview:
    small = array.nbytes <= _COPY_UP_TO
    return array.tobytes() if small else array.reshape(-1).view(np.uint8).data


def _tensor(field: int, array: NDArray[Any]) -> Parts:
    return [_tensor_head(field, array.dtype, array.shape), _data(array)]


def _bags_and_values(plan: Plan) -> Parts:
    parts: Parts = []
    if plan.mode is not None:
        parts.append(b"\x18" + _SMALL[plan.mode])
        for field, array in ((1, plan.lengths), (2, plan.offsets), (4, plan.weights)):
            if array is not None:
                parts += _tensor(field, array)
        if isinstance(plan.padding_id, bytes):
            parts += (_head(6, len(plan.padding_id)), plan.padding_id)
        elif plan.padding_id is not None:
            parts.append(b"\x28" + _varint(plan.padding_id % 2**64))
        parts.insert(0, _head(5, sum(map(len, parts))))
    if plan.values is not None:
        parts += _tensor(6, plan.values)
    if plan.lr is not None:
        parts.append(_DOUBLE(0x39, plan.lr))
    return parts


@functools.lru_cache(maxsize=4096)
def _op_head(
    kind: int,
    table: str,
    missing: int,
    dtype: int,
    ids_dtype: np.dtype[Any] | None,
    shape: tuple[int, ...],
    ids_bytes: int,
    after: int,
    field: int,
    stamp: int,
    pad: int = 0,
) -> bytes:
    """Return an op up to its ids, which are strings if they have no dtype."""
    name = table.encode()
    head = _head(1, len(name)) + name
    if missing:
        head += b"\x18" + _SMALL[missing]
    if dtype:
        head += b"\x20" + _SMALL[dtype]
    if stamp:
        head += b"\x41" + stamp.to_bytes(8, "little")
    if ids_dtype is None:
        head += _head(2, len(_axes(shape)) + ids_bytes) + _axes(shape)
    else:
        head += _tensor_head(2, ids_dtype, shape, pad)
    rest = ids_bytes + after
    head = _head(_OP_FIELDS[kind], len(head) + rest) + head
    head = _head(field, len(head) + rest) + head
    # Ids that arrive on a lane aligned are looked up where they are.
    if kind == LOOKUP and ids_dtype is not None and len(head) % 8:
        return _op_head(
            kind, table, missing, dtype, ids_dtype, shape, ids_bytes, 0, field, stamp, pad + 1
        )
    return head


def encode_ops(plans: list[Plan], field: int = 1) -> tuple[Parts, int]:
    """Return a ReadRequest or a WriteRequest, or ops for another message's field, and the size."""
    parts: Parts = []
    size = 0
    for plan in plans:
        ids = plan.ids
        rest = () if plan.kind == LOOKUP else _bags_and_values(plan)
        after = sum(map(len, rest)) if rest else 0
        dtype, data = (None, ids.fields) if type(ids) is Strings else (ids.dtype, _data(ids))
        head = _op_head(
            plan.kind,
            plan.table,
            plan.missing,
            plan.dtype,
            dtype,
            ids.shape,
            len(data),
            after,
            field,
            plan.stamp,
        )
        parts += (head, data, *rest)
        size += len(head) + len(data) + after
    return parts, size


def _read_input(plan: Plan) -> Parts:
    """Return an Input, as field 2."""
    encoded = encode_ops([plan], 2)[0]
    if plan.kind != LOOKUP or plan.ids.shape:
        return encoded
    request = pb.ComputeRequest.FromString(b"".join(encoded))
    request.inputs[0].lookup.ids.scalar = True
    return [request.SerializeToString()]


def encode_input(value: Input) -> Parts:
    """Return an Input, as field 2 of whichever message has it."""
    if value is None:
        return [_head(2, 0)]
    if isinstance(value, Plan):
        return _read_input(value)
    if isinstance(value, list):
        ops, size = encode_ops(value)
        head = _head(4, size)
        return [_head(2, len(head) + size), head, *ops]
    head = _tensor_head(3, value.dtype, value.shape)
    if not value.shape:  # A field that comes twice is merged.
        head = _head(3, 2) + b"\x38\x01" + head
    return [_head(2, len(head) + value.nbytes), head, _data(np.ascontiguousarray(value))]


def encode_compute(operator: pb.Operator, inputs: list[Input]) -> Parts:
    """Return a ComputeRequest."""
    head = operator.SerializeToString()
    return [_head(1, len(head)), head, *(part for each in inputs for part in encode_input(each))]


def encode_run(model: str, inputs: dict[str, Input]) -> Parts:
    """Return a RunModelRequest."""
    parts: Parts = [_head(1, len(name := model.encode())), name]
    for key, value in inputs.items():
        entry = [_head(1, len(name := key.encode())), name, *encode_input(value)]
        parts += (_head(2, sum(map(len, entry))), *entry)
    return parts


def encode_rows(
    keys: NDArray[Any] | Strings | None, rows: NDArray[Any], state: NDArray[Any] | None
) -> bytes:
    """Return a LoadRequest."""
    parts = _tensor(2, rows) + ([] if state is None else _tensor(3, state))
    if isinstance(keys, Strings):
        parts += (_head(1, len(keys.fields)), keys.fields)
    elif keys is not None:
        parts += _tensor(1, np.ascontiguousarray(keys))
    return b"".join([_head(3, sum(map(len, parts))), *parts])


def encode_identity(write_id: str, doubt: FirstAttempt | None, digest: int = 0) -> bytes:
    """Return the rest of a WriteRequest."""
    name = write_id.encode()
    fields = _head(2, len(name)) + name
    if doubt is not None:
        age = time.monotonic() - doubt.since
        fields += _RETRY(0x1A, 27, 0x09, doubt.epoch, 0x11, age, 0x19, doubt.version)
    return fields + _DIGEST(0x21, digest) if digest else fields


def encode_request(field: int, body: Parts, size: int, timeout: float) -> bytes:
    """Return a StreamRequest. It needs no id, as the SDK has one at a time on a stream."""
    return b"".join([_ENVELOPE(0x11, timeout, field << 3 | 2), _varint(size), *body])


def encode_run_reply(number: int, reply: bytes) -> bytes:
    """Return a StreamReply, for the server."""
    return b"".join([b"\x08", _varint(number), _head(5, len(reply)), reply])


def _fill(tensor: pb.Tensor, values: NDArray[Any] | Strings) -> None:
    tensor.shape.extend(values.shape)
    if isinstance(values, Strings):
        tensor.MergeFromString(values.fields)
    else:
        tensor.dtype, tensor.data = cast("pb.DType", CODES[values.dtype]), values.tobytes()


def encode_search(plan: SearchPlan) -> Parts:
    request = pb.SearchRequest(table=plan.table, k=plan.k, metric=cast("pb.Metric", plan.metric))
    request.stamp = plan.stamp
    _fill(request.exclude, plan.exclude)
    if plan.lengths is not None:
        _fill(request.exclude_lengths, plan.lengths)
    return [request.SerializeToString(), *encode_input(plan.queries)]
