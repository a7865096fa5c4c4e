"""This module shares memory with other libraries through DLPack, and synchronises the streams."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hotrows import InvalidRequest
from hotrows._common.dtypes import DENSE_CODES
from hotrows_server import _native
from hotrows_server.dense._backends import Backend, backend_of
from hotrows_server.dense._backends.kernel_args import View
from hotrows_server.dense._saved import before_write

if TYPE_CHECKING:
    from hotrows_server.dense._array import Array

_CPU, _CUDA = 1, 2
DEFAULT_STREAM, _NO_STREAM = 1, -1


def device_of(backend: Backend) -> tuple[int, int]:
    return (_CPU, 0) if backend.gpu is None else (_CUDA, backend.gpu)


def gpu_of(data: Any) -> int | None:
    kind, number = data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else (_CPU, 0)
    return int(number) if kind == _CUDA else None


def _lazily_negated(data: Any) -> bool:
    """Return whether torch has deferred a negation, so that the memory holds the wrong sign."""
    return hasattr(data, "is_neg") and bool(data.is_neg())


def can_import(data: Any, gpu: int) -> bool:
    if gpu_of(data) != gpu or _lazily_negated(data):
        return False
    return str(data.dtype).removeprefix("torch.") in DENSE_CODES


def import_view(data: Any, backend: Backend) -> View:
    if not hasattr(data, "__dlpack__") or _lazily_negated(data):
        raise InvalidRequest(f"a {type(data).__name__} cannot be shared; copy it with dense.array")
    if hasattr(data, "detach"):  # torch does not export a tensor that requires gradients.
        data = data.detach()
    # The producer makes this stream wait for the producer's queued work.
    stream = backend.kernels.stream or None
    try:
        try:
            capsule = data.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The producer predates DLPack 1.0.
            capsule = data.__dlpack__(stream=stream)
    except BufferError as error:
        raise InvalidRequest(f"the array cannot be shared ({error}); use dense.array") from None
    return _native.from_dlpack(backend.kernels, capsule)


def export_array(
    x: Array,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Return a DLPack capsule. This is `Array.__dlpack__`, so DLPack sets its parameters' names."""
    versioned = max_version is not None and max_version[0] >= 1
    buffer, _, _, shape, strides = x._view
    changes_device = dl_device is not None and tuple(dl_device) != device_of(x._backend)
    if changes_device and dl_device != (_CPU, 0):
        raise BufferError(f"an array on {x.device} can be lent there, or copied to the CPU")
    # torch aborts the process on a negative stride.
    is_reversed = any(stride < 0 and n > 1 for n, stride in zip(shape, strides, strict=True))
    must_copy = changes_device or is_reversed or (buffer.read_only and not versioned)
    if must_copy and copy is False:
        raise BufferError("this array is reversed, read-only or elsewhere, so it needs a copy")
    if changes_device:
        x = x._moved_to(backend_of("cpu"))
    elif copy or must_copy:
        x = x.copy()
    before_write(x._view[0])
    x = x._strided(x.shape, tuple(map(abs, x._view[4])))
    if x._backend.gpu is not None and stream != _NO_STREAM:
        x._backend.kernels.make_stream_wait(stream or DEFAULT_STREAM)
    return _native.to_dlpack(x._view, x._backend.gpu, versioned, bool(copy or must_copy))
