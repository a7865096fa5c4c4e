"""This module encodes the protobuf messages that carry tensors to the server.

It writes the wire format by hand, because the generated classes would copy each tensor two more
times.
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

# A message is built as a list of parts, so that its bytes are copied only once.
Parts = list[bytes | memoryview]

# The fields of a StreamRequest that can hold its body.
READ = pb.StreamRequest.READ_FIELD_NUMBER
WRITE = pb.StreamRequest.WRITE_FIELD_NUMBER
RUN_MODEL = pb.StreamRequest.RUN_MODEL_FIELD_NUMBER

_VARINT, _FIXED64, _DELIMITED = range(3)  # Protobuf's wire types.


def _tag(field: int, wire_type: int) -> bytes:
    return bytes([field << 3 | wire_type])


# The proto gives a field the same number in every kind of op, in both ReadRequest and WriteRequest,
# and in every message that has an Input. One constant therefore serves them all.
_OPS = pb.ReadRequest.OPS_FIELD_NUMBER
_INPUT = pb.ComputeRequest.INPUTS_FIELD_NUMBER
_TABLE, _IDS = pb.Lookup.TABLE_FIELD_NUMBER, pb.Lookup.IDS_FIELD_NUMBER
_BAGS, _VALUES = pb.Update.BAGS_FIELD_NUMBER, pb.Update.GRADIENTS_FIELD_NUMBER
_LENGTHS, _OFFSETS = pb.Bags.LENGTHS_FIELD_NUMBER, pb.Bags.OFFSETS_FIELD_NUMBER
_WEIGHTS = pb.Bags.WEIGHTS_FIELD_NUMBER
_FEATURES = pb.ReadOp.FEATURES_FIELD_NUMBER  # It has this number in WriteOp too.
_DATA = pb.Tensor.DATA_FIELD_NUMBER
_PADDING = 15  # Tensor reserves this field for bytes that align its data.
_ARRAY = pb.Input.ARRAY_FIELD_NUMBER
_MAP_KEY = 1  # Protobuf gives this number to the key in every map entry.
_WRITE_ID = pb.WriteRequest.WRITE_ID_FIELD_NUMBER

_MISSING_TAG = _tag(pb.Lookup.MISSING_FIELD_NUMBER, _VARINT)
_OP_DTYPE_TAG = _tag(pb.Lookup.DTYPE_FIELD_NUMBER, _VARINT)
_STAMP_TAG = _tag(pb.Lookup.STAMP_FIELD_NUMBER, _FIXED64)
_LR_TAG = _tag(pb.Update.LR_FIELD_NUMBER, _FIXED64)
_MODE_TAG = _tag(pb.Bags.MODE_FIELD_NUMBER, _VARINT)
_DTYPE_TAG = _tag(pb.Tensor.DTYPE_FIELD_NUMBER, _VARINT)
_SHAPE_TAG = _tag(pb.Tensor.SHAPE_FIELD_NUMBER, _VARINT)
_DIGEST_TAG = _tag(pb.WriteRequest.DIGEST_FIELD_NUMBER, _FIXED64)
_TIMEOUT_TAG = _tag(pb.StreamRequest.TIMEOUT_FIELD_NUMBER, _FIXED64)
# These are the fields for an integer padding id and for a string.
_BAGS_PADDING = pb.Bags.PADDING_ID_FIELD_NUMBER, pb.Bags.PADDING_KEY_FIELD_NUMBER
_OP_PADDING = pb.Lookup.PADDING_ID_FIELD_NUMBER, pb.Lookup.PADDING_KEY_FIELD_NUMBER
_SCALAR_INPUT = pb.Input(array=pb.Tensor(scalar=True)).SerializeToString()

_BYTE = [bytes([value]) for value in range(128)]  # These are the varints of one byte.
_DOUBLE = struct.Struct("<cd").pack  # A tag and its value.
_ENVELOPE = struct.Struct("<cdB").pack  # The timeout's tag and value, and the body's tag.
_DIGEST = struct.Struct("<cQ").pack
_OP_FIELDS = {
    LOOKUP: pb.ReadOp.LOOKUP_FIELD_NUMBER,
    POOL: pb.ReadOp.POOL_FIELD_NUMBER,
    PUT: pb.WriteOp.PUT_FIELD_NUMBER,
    UPDATE: pb.WriteOp.UPDATE_FIELD_NUMBER,
    DELETE: pb.WriteOp.DELETE_FIELD_NUMBER,
}
_COPY_UP_TO = 16_384  # Up to this many bytes, a copy is faster than a view.
# The server uses a pool's ids without a copy if they are aligned and take at least this many bytes.
_ALIGN_POOLS_FROM = 1 << 20


class FirstAttempt(NamedTuple):
    """A `FirstAttempt` records when and where a write was first sent.

    A retry carries it, so that the server can tell whether it would still remember the write's id.
    """

    epoch: int  # The epoch of the server that it was sent to.
    since: float  # The time, by `time.monotonic`.
    version: int  # A version that the server had reached before the write, or 0.


@functools.lru_cache(maxsize=4096)
def _varint(value: int) -> bytes:
    if value < 128:
        return _BYTE[value]
    return bytes((value & 127 | 128,)) + _varint(value >> 7)


@functools.lru_cache(maxsize=4096)
def _header(field: int, size: int) -> bytes:
    """Return the tag and the length that precede a length-delimited field."""
    return _BYTE[field << 3 | _DELIMITED] + _varint(size)


def _bytes_field(field: int, value: bytes) -> bytes:
    """Return a whole length-delimited field. It copies the value, so it suits short ones."""
    return _header(field, len(value)) + value


@functools.lru_cache(maxsize=4096)
def _axes(shape: tuple[int, ...]) -> bytes:
    return b"".join([_SHAPE_TAG + _varint(extent) for extent in shape])


@functools.lru_cache(maxsize=4096)
def _tensor_header(field: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Return a Tensor field up to the start of its data."""
    size = math.prod(shape) * dtype.itemsize
    header = _DTYPE_TAG + _BYTE[CODES[dtype]] + _axes(shape) + _header(_DATA, size)
    return _header(field, len(header) + size) + header


def _strings_header(field: int, strings: Strings) -> bytes:
    """Return a Tensor field up to the start of its strings."""
    axes = _axes(strings.shape)
    return _header(field, len(axes) + len(strings.fields)) + axes


def _view(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _tensor(field: int, array: NDArray[Any] | Strings) -> Parts:
    if isinstance(array, Strings):
        return [_strings_header(field, array), array.fields]
    data = array.tobytes() if array.nbytes <= _COPY_UP_TO else _view(array)
    return [_tensor_header(field, array.dtype, array.shape), data]


def _padding_field(padding_id: int | bytes, fields: tuple[int, int]) -> bytes:
    if isinstance(padding_id, bytes):
        return _bytes_field(fields[1], padding_id)
    return _tag(fields[0], _VARINT) + _varint(padding_id % 2**64)


def _bags(plan: Plan, mode: int) -> Parts:
    parts: Parts = [b"", _MODE_TAG + _BYTE[mode]]
    if plan.lengths is not None:
        parts += _tensor(_LENGTHS, plan.lengths)
    if plan.offsets is not None:
        parts += _tensor(_OFFSETS, plan.offsets)
    if plan.weights is not None:
        parts += _tensor(_WEIGHTS, plan.weights)
    if plan.padding_id is not None:
        parts.append(_padding_field(plan.padding_id, _BAGS_PADDING))
    parts[0] = _header(_BAGS, sum(map(len, parts)))
    return parts


@functools.lru_cache(maxsize=4096)
def _tables_and_options(
    tables: str | tuple[str, ...], missing: int, dtype: int, stamps: int | tuple[int, ...]
) -> bytes:
    """Return the fields of an op that do not depend on its arrays."""
    names = (tables,) if isinstance(tables, str) else tables
    fields = [_bytes_field(_TABLE, name.encode()) for name in names]
    if missing:
        fields.append(_MISSING_TAG + _BYTE[missing])
    if dtype:
        fields.append(_OP_DTYPE_TAG + _BYTE[dtype])
    if stamps:
        each = (stamps,) if isinstance(stamps, int) else stamps
        fields += [_STAMP_TAG + stamp.to_bytes(8, "little") for stamp in each]
    return b"".join(fields)


def _op_header(field: int, member: int, size: int) -> bytes:
    """Return what precedes an op's `size` bytes. `member` is its field in ReadOp or WriteOp."""
    header = _header(member, size)
    return _header(field, len(header) + size) + header


def _aligned_op_header(
    field: int, member: int, options: bytes, ids_header: bytes, rest: int, offset: int = 0
) -> bytes:
    """Return an op up to the data of its ids. The op starts at `offset`, and has `rest` more bytes.

    It is padded until the ids are 8-byte aligned, so that the server can read them from a lane
    without a copy.
    """
    pad = 0
    while True:  # The padding can make a length take one more byte.
        # Protobuf merges this Tensor, which has only padding, with the one that follows.
        fields = options + _bytes_field(_IDS, _bytes_field(_PADDING, bytes(pad))) + ids_header
        header = _op_header(field, member, len(fields) + rest) + fields
        if not (missing := -(offset + len(header)) % 8):
            return header
        pad += missing


def _op(plan: Plan, field: int, earlier: Parts) -> Parts:
    """Return an op that follows the `earlier` parts of its message."""
    options = _tables_and_options(plan.tables or plan.table, plan.missing, plan.dtype, plan.stamp)
    parts = [options, *_tensor(_IDS, plan.ids)]
    if plan.mode is not None:
        parts += _bags(plan, plan.mode)
    elif plan.padding_id is not None:
        parts.append(_padding_field(plan.padding_id, _OP_PADDING))
    if plan.values is not None:
        parts += _tensor(_VALUES, plan.values)
    if plan.lr is not None:
        parts.append(_DOUBLE(_LR_TAG, plan.lr))
    member = _FEATURES if plan.tables else _OP_FIELDS[plan.kind]
    if len(parts[2]) >= _ALIGN_POOLS_FROM and plan.kind == POOL and type(plan.ids) is not Strings:
        rest, offset = sum(map(len, parts[2:])), sum(map(len, earlier))
        parts[:2] = [_aligned_op_header(field, member, options, bytes(parts[1]), rest, offset)]
    else:
        parts[0] = _op_header(field, member, sum(map(len, parts))) + options
    return parts


@functools.lru_cache(maxsize=4096)
def _lookup_header(
    table: str,
    missing: int,
    dtype: int,
    stamp: int,
    ids_dtype: np.dtype[Any],
    shape: tuple[int, ...],
    field: int,
) -> bytes:
    """Return a lookup up to the data of its ids, which are the rest of it."""
    options = _tables_and_options(table, missing, dtype, stamp)
    ids_header = _tensor_header(_IDS, ids_dtype, shape)
    return _aligned_op_header(field, _OP_FIELDS[LOOKUP], options, ids_header, 8 * math.prod(shape))


def encode_ops(plans: list[Plan], field: int = _OPS) -> tuple[Parts, int]:
    """Return the ops, encoded as the repeated `field` of a message, and their size in bytes."""
    parts: Parts = []
    for plan in plans:
        ids = plan.ids
        if plan.kind == LOOKUP and plan.padding_id is None and type(ids) is not Strings:
            header = _lookup_header(
                plan.table, plan.missing, plan.dtype, plan.stamp, ids.dtype, ids.shape, field
            )
            parts += header, ids.tobytes() if ids.nbytes <= _COPY_UP_TO else _view(ids)
        else:
            parts += _op(plan, field, parts)
    return parts, sum(map(len, parts))


def _read_input(plan: Plan) -> Parts:
    """Return a lookup or a pool, encoded as an Input field."""
    encoded = encode_ops([plan], _INPUT)[0]
    if plan.kind != LOOKUP or plan.ids.shape:
        return encoded
    request = pb.ComputeRequest.FromString(b"".join(encoded))
    request.inputs[0].lookup.ids.scalar = True
    return [request.SerializeToString()]


def encode_input(value: Input) -> Parts:
    """Return an Input field for a ComputeRequest, a SearchRequest or a map of inputs."""
    if value is None:
        return [_header(_INPUT, 0)]
    if isinstance(value, Plan):
        return _read_input(value)
    if isinstance(value, list):
        ops, size = encode_ops(value)
        header = _header(pb.Input.STACK_FIELD_NUMBER, size)
        return [_header(_INPUT, len(header) + size), header, *ops]
    parts = _tensor(_ARRAY, value if value.flags.c_contiguous else value.copy())
    if not value.shape:  # Protobuf merges the two occurrences of the field.
        parts.insert(0, _SCALAR_INPUT)
    return [_header(_INPUT, sum(map(len, parts))), *parts]


def encode_compute(operator: pb.Operator, inputs: list[Input]) -> Parts:
    """Return a ComputeRequest."""
    parts: Parts = [_bytes_field(pb.ComputeRequest.OP_FIELD_NUMBER, operator.SerializeToString())]
    for each in inputs:
        parts += encode_input(each)
    return parts


def encode_run(model: str, inputs: dict[str, Input]) -> Parts:
    """Return a RunModelRequest."""
    parts: Parts = [_bytes_field(pb.RunModelRequest.MODEL_FIELD_NUMBER, model.encode())]
    for key, value in inputs.items():
        entry = [_bytes_field(_MAP_KEY, key.encode()), *encode_input(value)]
        parts += (_header(_INPUT, sum(map(len, entry))), *entry)
    return parts


def encode_rows(
    keys: NDArray[Any] | Strings | None, rows: NDArray[Any], state: NDArray[Any] | None
) -> bytes:
    """Return a LoadRequest that carries a chunk of rows."""
    message = pb.LoadRequest.Rows
    parts = _tensor(message.ROWS_FIELD_NUMBER, rows)
    parts += [] if state is None else _tensor(message.STATE_FIELD_NUMBER, state)
    if keys is not None:
        flat = keys if isinstance(keys, Strings) else np.ascontiguousarray(keys)
        parts += _tensor(message.KEYS_FIELD_NUMBER, flat)
    return b"".join([_header(pb.LoadRequest.ROWS_FIELD_NUMBER, sum(map(len, parts))), *parts])


def encode_identity(write_id: str, first_attempt: FirstAttempt | None, digest: int = 0) -> bytes:
    """Return the fields of a WriteRequest that follow its ops."""
    fields = _bytes_field(_WRITE_ID, write_id.encode())
    if first_attempt is not None:
        age = time.monotonic() - first_attempt.since
        retry = pb.Retry(epoch=first_attempt.epoch, age=age, version=first_attempt.version)
        fields += pb.WriteRequest(retry=retry).SerializeToString()
    return fields + _DIGEST(_DIGEST_TAG, digest) if digest else fields


def encode_request(field: int, body: Parts, size: int, timeout: float) -> bytes:
    """Return a StreamRequest. It has no id, because the SDK sends one at a time on a stream."""
    envelope = _ENVELOPE(_TIMEOUT_TAG, timeout, field << 3 | _DELIMITED)
    return b"".join([envelope, _varint(size), *body])


@functools.lru_cache(maxsize=1024)
def _search_options(table: str, k: int, metric: int, stamp: int) -> bytes:
    request = pb.SearchRequest(table=table, k=k, metric=cast("pb.Metric", metric), stamp=stamp)
    return request.SerializeToString()


def encode_search(plan: SearchPlan) -> Parts:
    """Return a SearchRequest."""
    parts: Parts = [_search_options(plan.table, plan.k, plan.metric, plan.stamp)]
    parts += _tensor(pb.SearchRequest.EXCLUDE_FIELD_NUMBER, plan.exclude)
    if plan.lengths is not None:
        parts += _tensor(pb.SearchRequest.EXCLUDE_LENGTHS_FIELD_NUMBER, plan.lengths)
    return parts + encode_input(plan.queries)
