"""This module defines the operators and small methods that `Array` and `Tensor` share."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotrows import InvalidRequest
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._layout import Axes, Shape

_T = TypeVar("_T", bound="Operators")


def binary(op: MapOp, reflected: bool = False) -> Callable[[_T, Any], _T]:
    def method(self: _T, other: Any, /) -> _T:
        return self._binary(op, other, reflected)

    return method


class Operators:
    """`Operators` is the base class that builds Python's operators from a few abstract methods."""

    __slots__ = ()
    # This makes NumPy's operators defer to ours instead of downloading the values.
    __array_ufunc__ = None

    def _unary(self, op: MapOp) -> Self:
        raise NotImplementedError

    def _binary(self, op: MapOp, other: Any, reflected: bool) -> Self:
        raise NotImplementedError

    def _reduce(self, op: ReduceOp, axis: Axes, keepdims: bool) -> Self:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def permute(self, *axes: Any) -> Self:
        raise NotImplementedError

    def numpy(self) -> NDArray[Any]:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = binary(MapOp.add), binary(MapOp.add, True)
    __sub__, __rsub__ = binary(MapOp.subtract), binary(MapOp.subtract, True)
    __mul__, __rmul__ = binary(MapOp.multiply), binary(MapOp.multiply, True)
    __truediv__, __rtruediv__ = binary(MapOp.divide), binary(MapOp.divide, True)
    __pow__, __rpow__ = binary(MapOp.power), binary(MapOp.power, True)
    __lt__, __gt__ = binary(MapOp.less), binary(MapOp.less, True)
    __le__, __ge__ = binary(MapOp.less_equal), binary(MapOp.less_equal, True)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else self._binary(MapOp.equal, other, False)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else self._binary(MapOp.not_equal, other, False)

    def __neg__(self) -> Self:
        return self._unary(MapOp.negative)

    def __pos__(self) -> Self:
        return self._binary(MapOp.multiply, 1, False)

    def abs(self) -> Self:
        return self._unary(MapOp.absolute)

    __abs__ = abs

    def maximum(self, other: Any) -> Self:
        return self._binary(MapOp.maximum, other, False)

    def minimum(self, other: Any) -> Self:
        return self._binary(MapOp.minimum, other, False)

    def exp(self) -> Self:
        return self._unary(MapOp.exp)

    def log(self) -> Self:
        return self._unary(MapOp.log)

    def sqrt(self) -> Self:
        return self._unary(MapOp.sqrt)

    def tanh(self) -> Self:
        return self._unary(MapOp.tanh)

    def sigmoid(self) -> Self:
        return self._unary(MapOp.sigmoid)

    def relu(self) -> Self:
        return self._unary(MapOp.relu)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce(ReduceOp.sum, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce(ReduceOp.mean, axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce(ReduceOp.max, axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce(ReduceOp.min, axis, keepdims)

    def transpose(self, *axes: Any) -> Self:
        """Permute the axes as `permute` does, or reverse them if none are given."""
        given = axes and axes[0] is not None
        return self.permute(*axes) if given else self.permute(range(self.ndim)[::-1])

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def item(self) -> Any:
        """Return the array's only value as a Python number."""
        if self.size != 1:
            raise InvalidRequest(
                f"an array of shape {self.shape} is no single number; reduce it first, with max() "
                "or sum()"
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidRequest("this gives a copy; to share memory, use np.from_dlpack")
        return np.asarray(self.numpy(), dtype)
