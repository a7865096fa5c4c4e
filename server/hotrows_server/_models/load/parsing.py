"""This module parses an ONNX file and converts its tensors to arrays, within size limits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray
from onnx import TensorProto

from hotrows import InvalidRequest
from hotrows._common.dtypes import BOOL, FLOAT32, dense_dtype
from hotrows._common.errors import Reason
from hotrows._common.formatting import brief
from hotrows._wire.protocol import check_model_size
from hotrows_server.dense._errors import error_context
from hotrows_server.dense._layout import compact_strides
from hotrows_server.dense._onnx.arithmetic import ONNX_DTYPES
from hotrows_server.dense._operands import overflowing_values

_MAX_FIELDS = 1_000_000
# A packed integer may take eight times as many bytes once it is parsed.
_MAX_PACKED_BYTES = 1 << 25
_FIXED_WIDTH = (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
_DAMAGED = "the model is not an ONNX file, or is damaged or cut short"


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise DecodeError


def _check_parse_cost(data: bytes) -> None:
    """Count the fields first, because a two-byte field can take hundreds of bytes once parsed."""
    fields = packed = 0
    pending: list[tuple[memoryview, Any]] = [(memoryview(data), onnx.ModelProto.DESCRIPTOR)]
    while pending:
        (message, descriptor), at = pending.pop(), 0
        while at < len(message):
            if (fields := fields + 1) > _MAX_FIELDS:
                raise InvalidRequest(
                    f"the model's file is over the limit of {_MAX_FIELDS:,} fields"
                )
            tag, at = _varint(message, at)
            # Protobuf's wire types are 0 (varint), 1 (64 bits), 2 (with a length) and 5 (32 bits).
            if (wire := tag & 7) in (1, 5):
                at += 8 if wire == 1 else 4
                continue
            if wire not in (0, 2):
                raise DecodeError
            size, at = _varint(message, at)
            if wire == 0:
                continue
            body, at = message[at : at + size], at + size
            if tag >> 32 or (field := descriptor.fields_by_number.get(tag >> 3)) is None:
                continue
            if field.message_type:
                pending.append((body, field.message_type))
            elif field.type == FieldDescriptor.TYPE_STRING:
                str(body, "utf-8")  # protobuf would return invalid UTF-8 as bytes.
            elif field.type not in _FIXED_WIDTH:
                packed += len(body)
    if packed > _MAX_PACKED_BYTES:
        raise InvalidRequest(
            f"the model's file is over the limit of {_MAX_PACKED_BYTES >> 20} MiB of integers "
            "outside raw_data"
        )


def _tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.name not in ("value_info", "metadata_props"):
            inner = getattr(message, field.name)
            if not isinstance(inner, Message):
                for each in inner:
                    yield from _tensors(each)
            elif message.HasField(field.name):
                yield from _tensors(inner)


def parse(data: bytes) -> onnx.ModelProto:
    check_model_size("the model", len(data))
    try:
        _check_parse_cost(data)
        model = onnx.ModelProto.FromString(data)
    except (DecodeError, IndexError, UnicodeDecodeError):
        raise InvalidRequest(_DAMAGED) from None
    if not model.HasField("graph"):
        raise InvalidRequest(f"{_DAMAGED}: it has no graph")
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data:
            files = [each.value for each in tensor.external_data if each.key == "location"]
            raise InvalidRequest(
                f"tensor {brief(tensor.name)} has its values in another file, "
                f"{brief(files[0] if files else '')}, and the server opens none; give load_model "
                "the model's path, with that file beside it"
            )
    return model


_REMEDIES: dict[int, str] = {
    TensorProto.DOUBLE: "call .float() on the model and on its example inputs, and export it again",
    TensorProto.STRING: "turn strings into integer ids outside the model",
}


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in ONNX_DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        remedy = _REMEDIES.get(code, "export the model with one of those in its place")
        raise InvalidRequest(
            f"its dtype is {name}, but must be one of {', '.join(sorted(ONNX_DTYPES.values()))}; "
            f"{remedy}"
        )
    return dense_dtype(ONNX_DTYPES[code])


def _check_fits_float32(values: NDArray[Any]) -> None:
    beyond = overflowing_values(values, FLOAT32)
    # Masks and bounds use the extremes of float64 to mean infinity.
    if (beyond := beyond[abs(beyond) != np.finfo(np.float64).max]).size:
        raise InvalidRequest(
            f"float64 is read as float32, which cannot hold {beyond[0]}",
            reason=Reason.VALUE_OUT_OF_RANGE,
        )


def array_of(tensor: TensorProto, label: str) -> NDArray[Any]:
    """Return a tensor's values. float64, which torch uses for some scalars, is read as float32."""
    with error_context(f"tensor {label}"):
        double = tensor.data_type == TensorProto.DOUBLE
        dtype = np.dtype(np.float64) if double else dtype_of(tensor.data_type)
        compact_strides(shape := tuple(tensor.dims[:64]))  # This validates the shape.
        if tensor.HasField("segment"):
            raise InvalidRequest("it is a segment of a tensor, and only whole ones are read")
        count, raw = math.prod(shape), tensor.raw_data
        listed = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        if tensor.HasField("raw_data"):
            if len(raw) != count * dtype.itemsize:
                raise InvalidRequest(
                    f"shape {shape} in {dtype} takes {count * dtype.itemsize:,} bytes, but its "
                    f"raw_data has {len(raw):,}"
                )
            values = np.frombuffer(raw, dtype).reshape(shape)
        elif len(listed) != count:
            raise InvalidRequest(f"shape {shape} has {count:,} values, not {len(listed):,}")
        else:
            values = onnx.numpy_helper.to_array(tensor)
        if double:
            _check_fits_float32(values)
    if dtype == BOOL:  # The kernels require a bool to be 0 or 1.
        return np.asarray(values.view(np.uint8) != 0)
    with np.errstate(over="ignore"):
        return values.astype(FLOAT32) if double else values
