"""This module defines arrays that are read in ranges of rows, from memory or from a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.arrays import to_host
from hotrows._common.errors import InvalidRequest
from hotrows._common.table_file import Span

# This function returns the rows [start, stop) as a new array. Ranges must be requested in ascending
# order.
ReadRows = Callable[[int, int], NDArray[Any]]
MapRows = Callable[[NDArray[Any]], NDArray[Any]]
Opener = Callable[[], AbstractContextManager[Any]]


class SourceTensor(ABC):
    """A `SourceTensor` is an array of known dtype and shape, whose rows are read on demand."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @abstractmethod
    def open(self) -> AbstractContextManager[ReadRows]: ...

    def check(self, what: str) -> None:  # noqa: B027 (most tensors can be read)
        """Raise if the tensor's values cannot be read."""

    def describe(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


class UnreadableTensor(SourceTensor):
    """An `UnreadableTensor` raises only if it is selected, as the file may have usable tensors."""

    def __init__(self, kind: str, shape: tuple[int, ...], advice: str) -> None:
        self.dtype, self.shape = np.dtype(object), shape
        self._kind, self._advice = kind, advice

    def check(self, what: str) -> None:
        raise InvalidRequest(f"{what} is {self.describe()}, which cannot be loaded; {self._advice}")

    def open(self) -> AbstractContextManager[ReadRows]:
        raise AssertionError("check() rejects it first")

    def describe(self) -> str:
        return f"{self._kind} {list(self.shape)}"


class _ArrayTensor(SourceTensor):
    """This tensor wraps a NumPy, torch or CuPy array, and copies rows to the host on demand."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = tuple(array.shape)
        self.dtype = to_host(array[:0] if self.shape else array).dtype

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        yield lambda start, stop: np.array(to_host(self._array[start:stop]), order="C")


def array_tensor(array: Any) -> SourceTensor:
    if hasattr(array, "is_floating_point"):  # This is a torch tensor.
        kind = str(array.dtype).removeprefix("torch.")
        if array.is_nested:
            return UnreadableTensor(f"nested {kind}", (), "its rows must have one length")
        shape = tuple(array.shape)
        if array.is_quantized or kind.startswith(("float8", "float4", "complex", "bits")):
            return UnreadableTensor(kind, shape, "convert it to float32 first")
        if str(array.layout) != "torch.strided":
            return UnreadableTensor(f"sparse {kind}", shape, "call to_dense() first")
        if array.is_meta:
            return UnreadableTensor(f"meta {kind}", shape, "it has no values")
    return _ArrayTensor(array)


class MappedTensor(SourceTensor):
    """A `MappedTensor` is a matrix that converts the rows of another tensor as they are read."""

    def __init__(
        self, source: SourceTensor, dtype: np.dtype[Any], dim: int, convert: MapRows
    ) -> None:
        self._source, self._convert = source, convert
        self.dtype, self.shape = dtype, (source.shape[0], dim)

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        with self._source.open() as read:
            yield lambda start, stop: self._convert(read(start, stop))


class FileTensor(SourceTensor):
    """A `FileTensor` reads raw values from a file.

    It does not memory-map the file, because mapped pages count as the process's memory, and
    touching a page of a file that has shrunk kills the process.
    """

    def __init__(self, opener: Opener, span: Span, *, fortran: bool = False) -> None:
        self._opener, self.start = opener, span.start
        self.dtype, self.shape = span.dtype, span.shape
        self._fortran = fortran and len(span.shape) == 2

    @classmethod
    def at(cls, path: str, span: Span, *, fortran: bool = False) -> "FileTensor":
        return cls(partial(open, path, "rb", buffering=0), span, fortran=fortran)

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        with self._opener() as file:
            yield partial(self._read, file)

    def _read(self, file: Any, start: int, stop: int) -> NDArray[Any]:
        if not self._fortran:
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            self._fill(file, start * math.prod(self.shape[1:]), rows)
            return rows
        columns = np.empty((self.shape[1], stop - start), self.dtype)
        for index, column in enumerate(columns):
            self._fill(file, index * self.shape[0] + start, column)
        return columns.T

    def _fill(self, file: Any, first_item: int, array: NDArray[Any]) -> None:
        file.seek(self.start + first_item * self.dtype.itemsize)
        left = array.reshape(-1).view(np.uint8).data
        while left:
            count = file.readinto(left)
            if not count:
                raise InvalidRequest(f"it is cut short at byte {file.tell():,}")
            left = left[count:]


def check_size(what: str, declared: int, actual: int) -> None:
    if declared != actual:
        fault = "is cut short" if actual < declared else "has more than its header describes"
        raise InvalidRequest(f"{what} {fault}: it should take {declared:,} bytes, not {actual:,}")
