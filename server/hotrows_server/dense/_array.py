"""This module defines `Array`, a strided view of a buffer on a backend, and its constructors."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotrows import InvalidRequest
from hotrows._common.arrays import dense_values, to_host
from hotrows._common.dtypes import BOOL, CODES, DENSE, dense_dtype
from hotrows._common.missing_values import NUMBERS, complete
from hotrows_server.dense import (
    _dlpack,
    _elementwise,
    _layout,
    _matmul,
    _operands,
    _reductions,
    _take,
)
from hotrows_server.dense._backends import Backend, backend_of, open_gpus
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp, View
from hotrows_server.dense._layout import Axes, Shape
from hotrows_server.dense._operators import Operators

_MAX_REPR_VALUES = 1 << 20  # `repr` has to download the values that it shows.


class Array(Operators):
    """An `Array` is an n-dimensional array with NumPy's method names. `dense.array` makes one."""

    __slots__ = ("_backend", "_view")

    def __init__(self, backend: Backend, view: View) -> None:
        self._backend = backend
        self._view = view  # (buffer, offset, dtype code, shape, strides), as kernels take it.

    @property
    def shape(self) -> Shape:
        return self._view[3]

    @property
    def strides(self) -> Shape:
        """The strides in bytes, as in NumPy."""
        return tuple(stride * self.dtype.itemsize for stride in self._view[4])

    @property
    def dtype(self) -> np.dtype[Any]:
        return DENSE[self._view[2]]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """One of "numpy", "cpu" and "cuda:N"."""
        return self._backend.name

    def __repr__(self) -> str:
        about = f"dtype={self.dtype}, device={self.device!r}"
        if self.size > _MAX_REPR_VALUES or not self.size:
            return f"array(shape={self.shape}, {about})"
        return f"array({np.array2string(self.numpy(), separator=', ', prefix='array(')}, {about})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.device)

    def _strided(self, shape: Shape, strides: Shape, offset: int = 0) -> Self:
        """Return another view of this array's buffer. Nothing here checks its bounds."""
        buffer, start, code = self._view[:3]
        return type(self)(self._backend, (buffer, start + offset, code, shape, strides))

    def _empty(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> "Array":
        return empty(self._backend, shape, dtype, strides)

    def _colocate(self, value: Any) -> "Array":
        """Return `value` as an array on the same backend as this array."""
        if isinstance(value, Array):
            return value._moved_to(self._backend)
        return import_array(value, self._backend)

    def _moved_to(self, backend: Backend) -> "Array":
        return self if backend is self._backend else upload(backend, self.numpy())

    def reshape(self, *shape: Any) -> "Array":
        """Return a view if the strides allow it, as a compact array's always do, or else a copy."""
        to = _layout.resolve_reshape(_layout.unpacked("a shape", shape), self.shape)
        if (strides := _layout.reshaped_strides(*self._view[3:], to)) is None:
            return self.copy()._strided(to, _layout.compact_strides(to))
        return self._strided(to, strides)

    def permute(self, *axes: Any) -> Self:
        order = _layout.axes(_layout.unpacked("axes", axes), self.ndim)
        if len(order) != self.ndim:
            raise InvalidRequest(f"axes {order} are not all those of shape {self.shape}")
        shape, strides = self._view[3:]
        return self._strided(tuple(shape[a] for a in order), tuple(strides[a] for a in order))

    def broadcast_to(self, *shape: Any) -> Self:
        to = _layout.unpacked("a shape", shape)
        return self._strided(to, _layout.broadcast_strides(*self._view[3:], to))

    def _slice(self, key: Any) -> Self:
        offset, shape, strides = _layout.sliced(*self._view[3:], key)
        return self._strided(shape, strides, offset)

    def __getitem__(self, key: Any) -> "Array":
        return self.take(key, axis=0) if _take.is_index_array(key) else self._slice(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if _take.is_index_array(key):
            raise _layout.BadIndex(
                "only slices can be assigned to; for a mask, use a[...] = dense.where(mask, b, a)"
            )
        _elementwise.assign(self._slice(key), value)

    def fill(self, value: float) -> None:
        _elementwise.assign(self, value)

    def take(self, indices: Any, axis: int | None = None) -> "Array":
        """Gather along an axis, or from the flattened array if `axis` is None."""
        if axis is None:
            return _take.take(self.reshape(-1), indices, 0)
        return _take.take(self, indices, _layout.axis(axis, self.ndim))

    def compact(self) -> "Array":
        """Return a contiguous row-major array. It is this array if that is already contiguous."""
        return self if _layout.is_compact(*self._view[3:]) else self.copy()

    def copy(self) -> "Array":
        return _elementwise.cast(self, self.dtype)

    def astype(self, dtype: DTypeLike) -> "Array":
        """Return a copy. Floats are truncated to integers, and are an error if they do not fit."""
        return _elementwise.checked_cast(self, dense_dtype(dtype))

    def to(self, device: str) -> "Array":
        """Return a copy on another device, or this array if it is already on that device."""
        return self._moved_to(backend_of(device))

    def numpy(self) -> NDArray[Any]:
        """Wait for the ops that produce this array, and return a copy in host memory."""
        self._download(host := np.empty(self.shape, self.dtype))
        return host

    def _download(self, host: NDArray[Any]) -> None:
        """Copy the values to a contiguous NumPy array that has as many bytes."""
        if host.size:
            self._backend.kernels.download(self.compact()._view, host.ctypes.data)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.device_of(self._backend)

    __dlpack__ = _dlpack.export_array

    def _unary(self, op: MapOp) -> "Array":
        return _elementwise.unary(op, self)

    def _binary(self, op: MapOp, other: Any, reflected: bool) -> "Array":
        if _is_tensor(other):
            return NotImplemented  # type: ignore[no-any-return]  # Python then asks the Tensor.
        return _elementwise.binary(op, self, other, reflected)

    def _reduce(self, op: ReduceOp, axis: Axes, keepdims: bool) -> "Array":
        return _reductions.reduce(op, self, axis, keepdims)

    def maximum(self, other: Any) -> Any:
        return other.maximum(self) if _is_tensor(other) else super().maximum(other)

    def minimum(self, other: Any) -> Any:
        return other.minimum(self) if _is_tensor(other) else super().minimum(other)

    def __matmul__(self, other: Any) -> "Array":
        if _is_tensor(other):
            return NotImplemented
        return _matmul.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Array":
        return _matmul.matmul(_operands.operand(self, other), self)

    def __iadd__(self, other: Any) -> "Array":
        return _elementwise.in_place(MapOp.add, self, other)

    def __isub__(self, other: Any) -> "Array":
        return _elementwise.in_place(MapOp.subtract, self, other)

    def __imul__(self, other: Any) -> "Array":
        return _elementwise.in_place(MapOp.multiply, self, other)

    def __itruediv__(self, other: Any) -> "Array":
        return _elementwise.in_place(MapOp.divide, self, other)

    def __ipow__(self, other: Any) -> "Array":
        return _elementwise.in_place(MapOp.power, self, other)

    def _assign_result(self, result: "Array") -> "Array":
        if not isinstance(result, Array):
            return result
        if result.shape != self.shape:
            raise InvalidRequest(f"a result of shape {result.shape} does not fit in {self.shape}")
        self[...] = result
        return self

    def __imatmul__(self, other: Any) -> "Array":
        return self._assign_result(self.__matmul__(other))

    def __iand__(self, other: Any) -> "Array":
        return self._assign_result(self & other)

    def __ior__(self, other: Any) -> "Array":
        return self._assign_result(self | other)

    def __ixor__(self, other: Any) -> "Array":
        return self._assign_result(self ^ other)

    def __and__(self, other: Any) -> "Array":
        return _elementwise.logical(MapOp.minimum, self, other)

    def __or__(self, other: Any) -> "Array":
        return _elementwise.logical(MapOp.maximum, self, other)

    def __xor__(self, other: Any) -> "Array":
        return _elementwise.logical(MapOp.not_equal, self, other)

    def __invert__(self) -> "Array":
        return _elementwise.logical(MapOp.equal, self, False)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__


def _is_tensor(value: Any) -> bool:
    return type(value) is not Array and isinstance(value, Operators)


def empty(
    backend: Backend, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None
) -> Array:
    """Return an uninitialised array. `strides`, if given, must leave no gaps."""
    strides = strides or _layout.compact_strides(shape)
    buffer = backend.kernels.allocate(math.prod(shape) * dtype.itemsize)
    return Array(backend, (buffer, 0, CODES[dtype], shape, strides))


def upload(backend: Backend, host: NDArray[Any]) -> Array:
    out = empty(backend, host.shape, host.dtype)
    if host.size:
        host = np.ascontiguousarray(host)
        backend.kernels.upload(out._view, host.ctypes.data)
    return out


def _restore(host: NDArray[Any], device: str) -> Array:
    """Unpickle an array. Saved pickles name this function, so it must keep its name."""
    return array(host, device=device)


def import_array(data: Any, backend: Backend) -> Array:
    """Return another library's array on a backend, without a copy if it is already on that GPU."""
    if backend.gpu is not None and _dlpack.can_import(data, backend.gpu):
        data = complete("an array's values", data, NUMBERS)
        return Array(backend, _dlpack.import_view(data, backend))
    return upload(backend, dense_values("an array's values", data, to_host))


def array(data: Any, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """Return a copy of anything array-like, on "numpy", "cpu", "cuda", "cuda:N" or "auto".

    By default, an `Array` or another library's GPU array stays on its device. Other data goes to
    "auto", which is the first GPU if there is one. Without a dtype, float64 becomes float32.
    """
    data = getattr(data, "data", data) if isinstance(data, Operators) else data
    if not isinstance(data, Array):
        data = complete("an array's values", data, NUMBERS)
    if device is not None:
        backend = backend_of(device)
    elif isinstance(data, Array):
        backend = data._backend
    else:
        backend = backend_of("auto" if (gpu := _dlpack.gpu_of(data)) is None else f"cuda:{gpu}")
    to = None if dtype is None else dense_dtype(dtype)
    if isinstance(data, Array):
        out = data._moved_to(backend)
    elif to is None or _dlpack.gpu_of(data) is not None:
        out = import_array(data, backend)
    else:
        out = upload(backend, _operands.host_values(data, to))
    is_alias = out is data or out._view[0].shared
    return out.astype(to or out.dtype) if is_alias or to not in (None, out.dtype) else out


def zeros(shape: Any, dtype: DTypeLike = "float32", *, device: str = "auto") -> Array:
    out = empty(backend_of(device), _layout.integers("a shape", shape), dense_dtype(dtype))
    out.fill(False)
    return out


def from_dlpack(data: Any) -> Array:
    """Return an array that shares its memory with an array of CuPy, torch, NumPy or the like."""
    if isinstance(data, Array):
        return data[...]
    complete("an array's values", data, NUMBERS)  # DLPack would drop a mask.
    gpu = _dlpack.gpu_of(data)
    backend = backend_of("cpu" if gpu is None else f"cuda:{gpu}")
    return Array(backend, _dlpack.import_view(data, backend))


def select(mask: Array, yes: Any, no: Any) -> Array:
    """Do what `dense.where` does, for arrays and numbers but not for tensors."""
    if not isinstance(mask, Array) or mask.dtype != BOOL:
        kind = mask.dtype if isinstance(mask, Array) else type(mask).__name__
        raise InvalidRequest(f"the mask must be a dense array of bool, not {kind}")
    return _elementwise.where(mask, yes, no)


def synchronize() -> None:
    """Wait until the GPUs have run all queued ops. Only benchmarks need to call this."""
    for backend in open_gpus():
        backend.kernels.synchronize()
