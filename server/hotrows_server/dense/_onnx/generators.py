"""This module implements the ONNX ops whose results come from shapes or from values on the host.

An op that has no input on a device leaves its result on the CPU.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows_server.dense._array import Array, upload
from hotrows_server.dense._backends import backend_of
from hotrows_server.dense._onnx.registry import HostArray, HostInts, Scalar, as_ints, as_item, op
from hotrows_server.dense._operands import host_values

_MAX_VALUES = 1 << 22


def iota(like: Array, count: int, start: int = 0) -> Array:
    """Return `count` consecutive integers on the backend of `like`."""
    out = like._empty((count,), INT64)
    if count:
        dry = like._backend.is_dry_run  # A dry run reads no values.
        host = np.arange(start, start + (0 if dry else count), dtype=INT64)
        like._backend.kernels.upload(out._view, host.ctypes.data)
    return out


def _on_cpu(values: NDArray[Any]) -> Array:
    return upload(backend_of("cpu"), values)


def _check_count(count: float) -> None:
    if count > _MAX_VALUES:
        raise InvalidRequest(f"{count:,.0f} values are over its limit of {_MAX_VALUES:,}")


def shape_of(shape: tuple[int, ...], start: int = 0, end: int | None = None) -> NDArray[np.int64]:
    return np.array(shape[start:end], INT64)


def size_of(shape: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array(math.prod(shape), INT64)


@op("Shape")
def _shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return upload(x._backend, shape_of(x.shape, start, end))


@op("Size")
def _size(x: Array) -> Array:
    return upload(x._backend, size_of(x.shape))


def fill_value(value: Scalar = 0.0) -> NDArray[Any]:
    """Return ConstantOfShape's attribute as an array with no axes."""
    values = host_values(value, FLOAT32) if isinstance(value, float) else np.asarray(value)
    return values.reshape(())


@op("ConstantOfShape")
def _constant_of_shape(shape: HostInts, *, value: Scalar = 0.0) -> Array:
    return _on_cpu(fill_value(value)).broadcast_to(as_ints("the shape", shape))


@op("Range")
def _range(start: HostArray, limit: HostArray, delta: HostArray, *, stash_type: int = 1) -> Array:
    """Return a range. Floats are computed in float64, whatever `stash_type` is."""
    if not start.dtype == limit.dtype == delta.dtype or start.dtype.kind == "b":
        raise InvalidRequest(
            f"it takes numbers of one dtype, not {start.dtype}, {limit.dtype} and {delta.dtype}"
        )
    first, end, step = (as_item("each input", each) for each in (start, limit, delta))
    if not step or not all(map(math.isfinite, (first, end, step))):
        raise InvalidRequest(f"there is no range from {first} to {end} in steps of {step}")
    count = -((first - end) // step) if start.dtype.kind == "i" else math.ceil((end - first) / step)
    _check_count(count)
    return _on_cpu((first + step * np.arange(max(count, 0))).astype(start.dtype))


@op("NonZero")
def _non_zero(x: HostArray) -> Array:
    _check_count(x.size * x.ndim)
    return _on_cpu(np.argwhere(x).T.astype(INT64))
