"""This module serialises a model as one self-contained ONNX message for the server."""

import io
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, EncodeError, Message

from hotrows._common.errors import InvalidRequest
from hotrows._common.files import reporting_file_errors, to_path
from hotrows._common.formatting import brief
from hotrows._files.optional_imports import require
from hotrows._files.validated_source import FileChangeDetector
from hotrows._wire.protocol import MAX_MODEL_BYTES, check_model_size, model_too_large

_READ_BYTES = 16 << 20

_LOOKALIKES = {
    b"PK\x03\x04": "it is a zip archive, as torch.save writes; use torch.onnx.export",
    b"\x1f\x8b": "it is gzipped; unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
}


class _ExternalTensor(NamedTuple):
    """An `_ExternalTensor` locates a tensor's values that are stored outside the model's file."""

    tensor: Any
    path: str
    offset: int
    length: int


def read_model(source: Any) -> bytes:
    """Return a model as serialised ONNX, with any external weights embedded."""
    if isinstance(source, str | os.PathLike):
        path = to_path(source)
        with reporting_file_errors(path):
            return _read_file(path)
    data = _serialised(source)
    check_model_size("the model", len(data))
    with reporting_file_errors("the model"):
        for tensor in _external_tensors(_parsed(data)):
            raise InvalidRequest(
                f"its weights are in {brief(_entries(tensor).get('location', ''))}; pass the path "
                "of the model's file, so that they can be found beside it"
            )
    return data


def _serialised(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        check_model_size("the model", memoryview(source).nbytes)
        return bytes(source)
    if callable(getattr(source, "read", None)):
        with reporting_file_errors("the model's file"):
            return _contents(source)
    try:
        # This is a Sequential of the server's package, which the SDK cannot import.
        if hasattr(source, "_to_onnx"):
            return bytes(source._to_onnx())
        proto = getattr(source, "model_proto", source)  # torch's ONNXProgram has this attribute.
        if isinstance(proto, Message) and proto.DESCRIPTOR.name == "ModelProto":
            return proto.SerializeToString()
    except EncodeError:
        raise model_too_large("the model", "more than protobuf can hold") from None
    kind = type(source)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    given = "None" if source is None else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"
    advice = "; export it with torch.onnx.export" if hasattr(source, "state_dict") else ""
    if source is None:
        advice = "; with dynamo=False, torch.onnx.export returns nothing, so pass what it wrote to"
    raise InvalidRequest(
        "a model is an ONNX file (its path, its bytes or the open file), a ModelProto, an "
        f"ONNXProgram or a dense.nn.Sequential, not {given}{advice}"
    )


def _contents(file: Any) -> bytes:
    """Read an open file from its start, because an export leaves the file's position at the end."""
    if getattr(file, "closed", False):
        raise InvalidRequest("it is closed")
    readable = not hasattr(file, "readable") or file.readable()
    if not readable or not isinstance(file.read(0), bytes):
        raise InvalidRequest("it is not open for reading bytes; open it with mode 'rb'")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    data = io.BytesIO()
    while part := file.read(_READ_BYTES):
        if data.tell() + len(part) > MAX_MODEL_BYTES:
            raise model_too_large("it", f"{data.tell() + len(part):,} bytes or more")
        data.write(part)
    if not data.tell():
        raise InvalidRequest("it is empty")
    return data.getvalue()


def _parsed(data: bytes) -> Any:
    try:
        model = require("onnx").ModelProto.FromString(data)
        if model.HasField("graph"):
            return model
    except DecodeError:
        pass
    why = (why for start, why in _LOOKALIKES.items() if data.startswith(start))
    raise InvalidRequest(next(why, "it is not an ONNX model, or is damaged or cut short"))


def _external_tensors(message: Any) -> Iterator[Any]:
    """Yield the tensors with external data, including those in attributes and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(each)


def _entries(tensor: Any) -> dict[str, Any]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _read_file(path: str) -> bytes:
    if os.path.isdir(path):
        raise InvalidRequest("it is a folder; pass the path of the .onnx file")
    changes = FileChangeDetector()
    changes.add(path)
    check_model_size("it", size := os.path.getsize(path))
    try:
        with open(path, "rb") as file:
            data = file.read(size)
        model = _parsed(data)
        if external := [_locate(tensor, path, changes) for tensor in _external_tensors(model)]:
            check_model_size("with its weights, it", size + sum(each.length for each in external))
            for each in external:
                _bring_in(each)
            data = model.SerializeToString()
        return data
    finally:
        changes.check()  # A model that is being rewritten may look damaged, or may mix two exports.


def _locate(tensor: Any, model: str, changes: FileChangeDetector) -> _ExternalTensor:
    entries, what = _entries(tensor), f"tensor {brief(tensor.name)}"
    path = _weights_path(model, entries.get("location", ""), what)
    if path not in changes.signatures:
        if not os.path.exists(path):
            raise InvalidRequest(
                f"its weights are in {path}, which is missing; that file must go wherever the "
                "model does, under the name that it was exported with"
            )
        changes.add(path, may_be_empty=True)
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else _nbytes(tensor)
        if min(offset, length) < 0:
            raise ValueError
    except (KeyError, ValueError):
        raise InvalidRequest(f"{what} has no valid offset and length in {path}") from None
    if (size := os.path.getsize(path)) < offset + length:
        raise InvalidRequest(
            f"{path} is cut short, or is another model's: it has {size:,} bytes, and {what} ends "
            f"at {offset + length:,}"
        )
    return _ExternalTensor(tensor, path, offset, length)


def _nbytes(tensor: Any) -> int:
    dtype = require("onnx.helper").tensor_dtype_to_np_dtype(tensor.data_type)
    return int(math.prod(tensor.dims) * dtype.itemsize)


def _weights_path(model: str, location: Any, what: str) -> str:
    """Return the path of a weights file, which must be inside the model's folder.

    Without this check, an untrusted model could send any of the user's files to the server.
    """
    if not isinstance(location, str) or not location or "\0" in location:
        raise InvalidRequest(f"{what} is said to be in a file named {brief(location)}")
    folder = os.path.dirname(model)
    path = os.path.join(folder, location)
    # In a download cache, the model and its weights are both symbolic links into one other folder.
    allowed = os.path.realpath(folder), os.path.dirname(os.path.realpath(model))
    climbs = os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir
    if climbs or not os.path.realpath(path).startswith(tuple(os.path.join(a, "") for a in allowed)):
        raise InvalidRequest(
            f"{what} is in {brief(location)}, which leads out of the model's folder; weights "
            "must be in that folder or below it"
        )
    return path


def _bring_in(external: _ExternalTensor) -> None:
    """Embed a tensor's external values in the model."""
    tensor = external.tensor
    with open(external.path, "rb") as file:
        file.seek(external.offset)
        tensor.raw_data = file.read(external.length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
