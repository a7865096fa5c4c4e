"""The stream's messages, by the field numbers of proto/hotrows/v1/hotrows.proto.

The generated classes would copy each tensor twice more, in each direction.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._dtypes import CODES, FLOATS
from hotrows._errors import ERRORS, Error
from hotrows._plan import LOOKUP, Plan
from hotrows._results import ReadResult
from hotrows.v1 import hotrows_pb2 as pb

# A message in parts, which are joined once, at the end.
Parts = list[bytes | memoryview]

_SMALL = [bytes([value]) for value in range(128)]
_DOUBLE = struct.Struct("<Bd").pack  # A tag and its value.
_COPY_UP_TO = 4096  # Bytes. Copying fewer is quicker than making a view.


def _varint(value: int) -> bytes:
    if value < 128:
        return _SMALL[value]
    if value < 16384:
        return bytes((value & 127 | 128, value >> 7))
    return bytes((value & 127 | 128,)) + _varint(value >> 7)


def _nested(field: int, parts: Parts) -> Parts:
    return [_SMALL[field << 3 | 2] + _varint(sum(map(len, parts))), *parts]


def _tensor(field: int, array: NDArray[Any]) -> Parts:
    size = array.nbytes
    head = b"\x08" + _SMALL[CODES[array.dtype]]
    for extent in array.shape:
        head += b"\x10" + _varint(extent)
    head += b"\x1a" + _varint(size)
    data = array.tobytes() if size <= _COPY_UP_TO else array.reshape(-1).view(np.uint8).data
    return [_SMALL[field << 3 | 2] + _varint(len(head) + size) + head, data]


def _bags(plan: Plan, mode: int) -> Parts:
    parts: Parts = [b"\x18" + _SMALL[mode]]
    for field, array in ((1, plan.lengths), (2, plan.offsets), (4, plan.weights)):
        if array is not None:
            parts += _tensor(field, array)
    if plan.padding_id is not None:
        parts.append(b"\x28" + _varint(plan.padding_id % 2**64))
    return _nested(5, parts)


def encode_ops(plans: list[Plan], writes: bool) -> Parts:
    """Return a StreamRequest's `read` or `write` field."""
    ops: Parts = []
    for plan in plans:
        name = plan.table.encode()
        parts: Parts = [b"\x0a" + _varint(len(name)) + name, *_tensor(2, plan.ids)]
        if plan.missing:
            parts.append(b"\x18" + _SMALL[plan.missing])
        if plan.dtype > pb.DTYPE_FLOAT32:
            parts.append(b"\x20" + _SMALL[plan.dtype])
        if plan.mode is not None:
            parts += _bags(plan, plan.mode)
        if plan.values is not None:
            parts += _tensor(6, plan.values)
        if plan.lr is not None:
            parts.append(_DOUBLE(0x39, plan.lr))
        ops += _nested(1, _nested(plan.kind % 2 + 1, parts))
    return _nested(4 if writes else 3, ops)


def encode_request(ops: Parts, timeout: float) -> bytes:
    """Return a StreamRequest. It needs no id, as the SDK has one at a time on a stream."""
    return b"".join((_DOUBLE(0x11, timeout), *ops))


def _fields(message: bytes, at: int, end: int) -> list[tuple[int, int, int]]:
    """Return (field, value, 0) for each number, and (field, start, end) for all else."""
    fields = []
    while at < end:
        tag = message[at]
        at += 1
        if tag > 127:
            tag, at = _long_varint(message, at, tag)
        kind = tag & 7
        if kind in (1, 5):
            value = 8 if kind == 1 else 4
        else:
            value = message[at]
            at += 1
            if value > 127:
                value, at = _long_varint(message, at, value)
        if kind == 0:
            fields.append((tag >> 3, value, 0))
        else:
            fields.append((tag >> 3, at, at + value))
            at += value
    return fields


def _long_varint(message: bytes, at: int, first: int) -> tuple[int, int]:
    value, shift = first & 127, 7
    while True:
        byte = message[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7


def _rows(message: bytes, at: int, end: int) -> NDArray[Any]:
    code, data_at = 0, 0
    shape: list[int] = []
    for field, value, stop in _fields(message, at, end):
        if field == 1:
            code = value
        elif field == 2 and stop:  # Packed, as a proxy that parses messages would leave it.
            shape = list(pb.Tensor.FromString(message[at:end]).shape)
        elif field == 2:
            shape.append(value)
        elif field == 3:
            data_at = value
    # The copy is aligned and writable, as callers expect.
    return np.ndarray(shape, FLOATS[code], message, data_at).copy()


def decode_reply(message: bytes) -> tuple[int, list[tuple[int, int]]]:
    """Return a StreamReply's version and where its results lie, or raise its error."""
    for field, at, end in _fields(message, 0, len(message)):
        if field == 2:
            error = pb.Error.FromString(message[at:end])
            raise ERRORS.get(error.name, Error)(error.message)
        if field in (3, 4):
            version, results = 0, []
            for inner, value, stop in _fields(message, at, end):
                if inner == 1:
                    version = value
                elif inner == 2:
                    results.append((value, stop))
            return version, results
    raise Error("the server's reply is empty")


def decode_result(message: bytes, span: tuple[int, int], version: int, plan: Plan) -> ReadResult:
    found = None
    for field, at, end in _fields(message, *span):
        if field == 1:
            rows = _rows(message, at, end)
        elif field == 2 and end > at:
            found = np.frombuffer(message, np.bool_, end - at, at).copy()
    shape = plan.ids.shape
    return ReadResult(rows if shape or plan.kind != LOOKUP else rows[0], found, version, shape)
