"""This module decodes the protobuf messages that carry tensors from the server.

It parses most of them by hand, because the generated classes would copy the rows twice and leave
them read-only.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk, ScanHeader
from hotrows._common.dtypes import DTYPES
from hotrows._common.errors import Error
from hotrows._common.planning.plan import LOOKUP, Plan, check_out_shape, row_axes
from hotrows._common.planning.search import SearchResult
from hotrows._common.results import ReadResult
from hotrows._common.settings import Settings
from hotrows._wire.error_codec import parse_error
from hotrows.v1 import hotrows_pb2 as pb

# A reply is `bytes` or, if it is large, a writable view of memory that nothing else refers to.
Message = bytes | memoryview

_VARINT, _WIRE_64_BITS, _WIRE_32_BITS = 0, 1, 5  # Protobuf's wire types.
_FIXED_WIDTH = _WIRE_64_BITS, _WIRE_32_BITS

_ERROR, _RUN_MODEL = pb.StreamReply.ERROR_FIELD_NUMBER, pb.StreamReply.RUN_MODEL_FIELD_NUMBER
_READ_OR_WRITE = pb.StreamReply.READ_FIELD_NUMBER, pb.StreamReply.WRITE_FIELD_NUMBER
_VERSION = pb.ReadReply.VERSION_FIELD_NUMBER  # It has this number in every kind of reply.
_RESULTS = pb.ReadReply.RESULTS_FIELD_NUMBER
_OUTPUTS = pb.RunModelReply.OUTPUTS_FIELD_NUMBER  # It has this number in ComputeReply too.
_NAMES, _KEYS = pb.RunModelReply.NAMES_FIELD_NUMBER, pb.SearchReply.KEYS_FIELD_NUMBER
_SCORES, _COUNTS = pb.SearchReply.SCORES_FIELD_NUMBER, pb.SearchReply.COUNTS_FIELD_NUMBER
_ROWS, _FOUND = pb.ReadResult.ROWS_FIELD_NUMBER, pb.ReadResult.FOUND_FIELD_NUMBER
_DTYPE, _SHAPE = pb.Tensor.DTYPE_FIELD_NUMBER, pb.Tensor.SHAPE_FIELD_NUMBER
_DATA = pb.Tensor.DATA_FIELD_NUMBER

_FIXED64 = struct.Struct("<Q").unpack_from
_IN_PLACE_FROM = 128 << 10  # Arrays of fewer bytes are faster to copy.
_PREFIX_BYTES, _MAX_PREFIXES = 64, 4096
# A Tensor's other fields take at least 16 bytes. The server pads them until its values are aligned.
_MIN_HEADER_BYTES, _ALIGNMENT = 16, 64
_STRING_HEADER = pb.Tensor(dtype=pb.DTYPE_STRING).SerializeToString()


class _ResultLayout(NamedTuple):
    """A `_ResultLayout` gives the shape of one result and its position in the reply."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows_at: int
    found: slice | None


# The first bytes of a reply with one result hold all its lengths and shapes, so they can serve as
# the key of a cache of parsed layouts.
_known_prefixes: dict[bytes, tuple[int, list[_ResultLayout]]] = {}
# This has the shape and the dtype for the bytes that precede a Tensor's values.
_known_headers: dict[bytes, tuple[tuple[int, ...], np.dtype[Any]]] = {}


def _remember(cache: dict[bytes, Any], key: bytes, value: Any) -> None:
    if len(cache) >= _MAX_PREFIXES:
        cache.clear()
    cache[key] = value


def _fields(message: Message, at: int, end: int) -> list[tuple[int, int, int]]:
    """Return (field, value, 0) for each varint, and (field, start, end) for every other field."""
    fields = []
    while at < end:
        tag = message[at]
        at += 1
        if tag > 127:
            tag, at = _long_varint(message, at, tag)
        kind = tag & 7
        if kind in _FIXED_WIDTH:
            value = 8 if kind == _WIRE_64_BITS else 4
        else:
            value = message[at]
            at += 1
            if value > 127:
                value, at = _long_varint(message, at, value)
        if kind == _VARINT:
            fields.append((tag >> 3, value, 0))
        else:
            fields.append((tag >> 3, at, at + value))
            at += value
    return fields


def _long_varint(message: Message, at: int, first: int) -> tuple[int, int]:
    value, shift = first & 127, 7
    while True:
        byte = message[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7


def _tensor(message: Message, at: int, end: int) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """Return a Tensor's shape and dtype, and where its values start."""
    aligned = (at + _MIN_HEADER_BYTES + _ALIGNMENT - 1) & -_ALIGNMENT
    header = bytes(message[at:aligned])
    if known := _known_headers.get(header):
        return *known, aligned
    code, values_at = 0, 0
    shape: list[int] = []
    for field, value, stop in _fields(message, at, end):
        if field == _DTYPE:
            code = value
        elif field == _SHAPE and stop:  # A proxy that re-encodes messages packs the shape.
            shape = list(pb.Tensor.FromString(bytes(message[at:end])).shape)
        elif field == _SHAPE:
            shape.append(value)
        elif field == _DATA:
            values_at = value
    if values_at == aligned:
        _remember(_known_headers, header, (tuple(shape), DTYPES[code]))
    return tuple(shape), DTYPES[code], values_at


def _layout(message: bytes, span: tuple[int, int]) -> _ResultLayout:
    parts = {part: (at, end) for part, at, end in _fields(message, *span) if end > at}
    return _ResultLayout(
        *_tensor(message, *parts[_ROWS]), slice(*parts[_FOUND]) if _FOUND in parts else None
    )


def _parse(message: bytes) -> tuple[int | None, list[_ResultLayout]]:
    """Return the positions of a StreamReply's version and results, or raise its error."""
    for field, at, end in _fields(message, 0, len(message)):
        if field == _ERROR:
            raise parse_error(message[at:end])
        if field in _READ_OR_WRITE:
            fields = _fields(message, at, end)
            version_at = next((start for inner, start, _ in fields if inner == _VERSION), None)
            layouts = [
                _layout(message, (start, stop))
                for inner, start, stop in fields
                if inner == _RESULTS
            ]
            plain = [(each.rows_at, each.found) for each in layouts] == [(_PREFIX_BYTES, None)]
            if plain and version_at == len(message) - 8:
                _remember(_known_prefixes, message[:_PREFIX_BYTES], (version_at, layouts))
            return version_at, layouts
    raise Error("the server's reply is empty")


class _Writable:
    """A `_Writable` exposes a reply's bytes as writable memory.

    This is safe because nothing else refers to the bytes.
    """

    def __init__(self, message: bytes) -> None:
        self._message = message
        self.__array_interface__ = interface = np.frombuffer(message, np.uint8).__array_interface__
        interface["data"] = interface["data"][0], False


def _values(
    message: Message, shape: tuple[int, ...], dtype: np.dtype[Any], at: int
) -> NDArray[Any]:
    values: NDArray[Any] = np.ndarray(shape, dtype, message, at)
    if values.nbytes < _IN_PLACE_FROM or at % 16:
        return values.copy()
    if isinstance(message, memoryview):
        return values
    return np.ndarray(shape, dtype, np.asarray(_Writable(message)), at)


def decode_version(message: bytes) -> int:
    at, _ = _parse(message)
    return 0 if at is None else _FIXED64(message, at)[0]


def decode_results(message: bytes, plans: list[Plan]) -> list[ReadResult]:
    at, layouts = _known_prefixes.get(message[:_PREFIX_BYTES]) or _parse(message)
    version = 0 if at is None else _FIXED64(message, at)[0]
    results = []
    for index, plan in enumerate(plans):
        if plan.out is not None:  # Check every `out` before writing to any.
            check_out_shape(plan.out, (*row_axes(plan), layouts[index].shape[-1]))
    for index, plan in enumerate(plans):
        shape, dtype, rows_at, found_at = layouts[index]
        ids_shape = plan.ids.shape
        if not ids_shape and plan.kind == LOOKUP:  # A single id travels as a list of one.
            shape = shape[1:]
        if (rows := plan.out) is None:
            rows = _values(message, shape, dtype, rows_at)
        else:
            rows[...] = np.ndarray(shape, dtype, message, rows_at)
        found = None if found_at is None else np.frombuffer(message[found_at], np.bool_).copy()
        results.append(ReadResult(rows, found, version, ids_shape))
    return results


def decode_outputs(message: Message) -> list[NDArray[Any]]:
    """Return the outputs in a ComputeReply."""
    fields = _fields(message, 0, len(message))
    return [
        _values(message, *_tensor(message, at, end))
        for field, at, end in fields
        if field == _OUTPUTS
    ]


def unwrap_run(message: bytes) -> bytes:
    """Return the RunModelReply in a StreamReply, or raise its error."""
    parts = {field: slice(at, end) for field, at, end in _fields(message, 0, len(message))}
    if _RUN_MODEL not in parts:
        error = parts.get(_ERROR)
        raise parse_error(message[error]) if error else Error("the reply is empty")
    return message[parts[_RUN_MODEL]]


def decode_run(message: Message) -> tuple[dict[str, NDArray[Any]], int]:
    """Return the outputs and the version in a RunModelReply."""
    version, names, outputs = 0, [], []
    for field, at, end in _fields(message, 0, len(message)):
        if field == _VERSION:
            version = _FIXED64(message, at)[0]
        elif field == _OUTPUTS:
            outputs.append(_values(message, *_tensor(message, at, end)))
        elif field == _NAMES:
            names.append(str(message[at:end], "utf-8"))
    return dict(zip(names, outputs, strict=True)), version


def _flat(tensor: pb.Tensor) -> NDArray[Any]:
    """Return a parsed Tensor's values. Numbers are a read-only view."""
    if tensor.dtype == pb.DTYPE_STRING:
        return np.array(list(tensor.strings), object)
    return np.frombuffer(tensor.data, DTYPES[tensor.dtype])


def _array(tensor: pb.Tensor) -> NDArray[Any]:
    return _flat(tensor).reshape(tuple(tensor.shape))


def decode_chunk(message: bytes) -> tuple[ScanHeader | None, Chunk]:
    """Return the header and the rows in a ScanReply. Only the first reply has a header."""
    reply = pb.ScanReply.FromString(message)
    header = None
    if reply.HasField("settings"):
        settings = Settings.from_proto(reply.settings)
        header = ScanHeader(reply.version, reply.num_rows, settings, reply.steps, reply.stamp)
    keys = _flat(reply.keys) if reply.HasField("keys") else None
    state = _array(reply.state) if reply.HasField("state") else None
    return header, Chunk(keys, _array(reply.rows), state)


def decode_search(message: Message) -> SearchResult:
    version, arrays = 0, {}
    for field, at, end in _fields(message, 0, len(message)):
        if field == _VERSION:
            version = _FIXED64(message, at)[0]
        elif field == _KEYS and message[at : at + len(_STRING_HEADER)] == _STRING_HEADER:
            arrays[field] = _array(pb.Tensor.FromString(bytes(message[at:end])))
        elif field in (_KEYS, _SCORES, _COUNTS):
            arrays[field] = _values(message, *_tensor(message, at, end))
    return SearchResult(arrays[_KEYS], arrays[_SCORES], arrays[_COUNTS], version)
