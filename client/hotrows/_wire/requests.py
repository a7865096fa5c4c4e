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


def _header(field: int, size: int) -> bytes:
    return _SMALL[field << 3 | 2] + _varint(size)


def _axes(shape: tuple[int, ...]) -> bytes:
    return b"".join(b"\x10" + _varint(extent) for extent in shape)


def _tensor_header(field: int, dtype: np.dtype[Any], shape: tuple[int, ...], pad: int = 0) -> bytes:
    size = math.prod(shape) * dtype.itemsize
    padding = _header(15, pad) + bytes(pad) if pad else b""
    header = b"\x08" + _SMALL[CODES[dtype]] + _axes(shape) + padding + _header(3, size)
    return _header(field, len(header) + size) + header


def _data(array: NDArray[Any]) -> bytes | memoryview:
    small = array.nbytes <= _COPY_UP_TO
    return array.tobytes() if small else array.reshape(-1).view(np.uint8).data


def _tensor(field: int, array: NDArray[Any]) -> Parts:
    return [_tensor_header(field, array.dtype, array.shape), _data(array)]


def _bags_and_values(plan: Plan) -> Parts:
    parts: Parts = []
    if plan.mode is not None:
        parts.append(b"\x18" + _SMALL[plan.mode])
        for field, array in ((1, plan.lengths), (2, plan.offsets), (4, plan.weights)):
            if array is not None:
                parts += _tensor(field, array)
        if isinstance(plan.padding_id, bytes):
            parts += (_header(6, len(plan.padding_id)), plan.padding_id)
        elif plan.padding_id is not None:
            parts.append(b"\x28" + _varint(plan.padding_id % 2**64))
        parts.insert(0, _header(5, sum(map(len, parts))))
    if plan.values is not None:
        parts += _tensor(6, plan.values)
    if plan.lr is not None:
        parts.append(_DOUBLE(0x39, plan.lr))
    return parts


@functools.lru_cache(maxsize=4096)
def _op_header(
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
    header = _header(1, len(name)) + name
    if missing:
        header += b"\x18" + _SMALL[missing]
    if dtype:
        header += b"\x20" + _SMALL[dtype]
    if stamp:
        header += b"\x41" + stamp.to_bytes(8, "little")
    if ids_dtype is None:
        header += _header(2, len(_axes(shape)) + ids_bytes) + _axes(shape)
    else:
        header += _tensor_header(2, ids_dtype, shape, pad)
    rest = ids_bytes + after
    header = _header(_OP_FIELDS[kind], len(header) + rest) + header
    header = _header(field, len(header) + rest) + header
    # Ids that arrive on a lane aligned are looked up where they are.
    if kind == LOOKUP and ids_dtype is not None and len(header) % 8:
        return _op_header(
            kind, table, missing, dtype, ids_dtype, shape, ids_bytes, 0, field, stamp, pad + 1
        )
    return header


def encode_ops(plans: list[Plan], field: int = 1) -> tuple[Parts, int]:
    """Return a ReadRequest or a WriteRequest, or ops for another message's field, and the size."""
    parts: Parts = []
    size = 0
    for plan in plans:
        ids = plan.ids
        rest = () if plan.kind == LOOKUP else _bags_and_values(plan)
        after = sum(map(len, rest)) if rest else 0
        dtype, data = (None, ids.fields) if type(ids) is Strings else (ids.dtype, _data(ids))
        header = _op_header(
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
        parts += (header, data, *rest)
        size += len(header) + len(data) + after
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
        return [_header(2, 0)]
    if isinstance(value, Plan):
        return _read_input(value)
    if isinstance(value, list):
        ops, size = encode_ops(value)
        header = _header(4, size)
        return [_header(2, len(header) + size), header, *ops]
    header = _tensor_header(3, value.dtype, value.shape)
    if not value.shape:  # A field that comes twice is merged.
        header = _header(3, 2) + b"\x38\x01" + header
    return [_header(2, len(header) + value.nbytes), header, _data(np.ascontiguousarray(value))]


def encode_compute(operator: pb.Operator, inputs: list[Input]) -> Parts:
    """Return a ComputeRequest."""
    header = operator.SerializeToString()
    return [
        _header(1, len(header)),
        header,
        *(part for each in inputs for part in encode_input(each)),
    ]


def encode_run(model: str, inputs: dict[str, Input]) -> Parts:
    """Return a RunModelRequest."""
    parts: Parts = [_header(1, len(name := model.encode())), name]
    for key, value in inputs.items():
        entry = [_header(1, len(name := key.encode())), name, *encode_input(value)]
        parts += (_header(2, sum(map(len, entry))), *entry)
    return parts


def encode_rows(
    keys: NDArray[Any] | Strings | None, rows: NDArray[Any], state: NDArray[Any] | None
) -> bytes:
    """Return a LoadRequest."""
    parts = _tensor(2, rows) + ([] if state is None else _tensor(3, state))
    if isinstance(keys, Strings):
        parts += (_header(1, len(keys.fields)), keys.fields)
    elif keys is not None:
        parts += _tensor(1, np.ascontiguousarray(keys))
    return b"".join([_header(3, sum(map(len, parts))), *parts])


def encode_identity(write_id: str, first_attempt: FirstAttempt | None, digest: int = 0) -> bytes:
    """Return the rest of a WriteRequest."""
    name = write_id.encode()
    fields = _header(2, len(name)) + name
    if first_attempt is not None:
        age = time.monotonic() - first_attempt.since
        fields += _RETRY(
            0x1A, 27, 0x09, first_attempt.epoch, 0x11, age, 0x19, first_attempt.version
        )
    return fields + _DIGEST(0x21, digest) if digest else fields


def encode_request(field: int, body: Parts, size: int, timeout: float) -> bytes:
    """Return a StreamRequest. It needs no id, as the SDK has one at a time on a stream."""
    return b"".join([_ENVELOPE(0x11, timeout, field << 3 | 2), _varint(size), *body])


def encode_run_reply(number: int, reply: bytes) -> bytes:
    """Return a StreamReply, for the server."""
    return b"".join([b"\x08", _varint(number), _header(5, len(reply)), reply])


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
