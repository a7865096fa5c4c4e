"""Runs ops on the host, for constants and shapes, within a budget that a model cannot overrun."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import CODES
from hotrows_server._models.graph import Node
from hotrows_server.dense._array import Array, upload
from hotrows_server.dense._backends import Backend, backend_of
from hotrows_server.dense._dry_run import DryRunDevice, Limits
from hotrows_server.dense._layout import Shape, compact_strides
from hotrows_server.dense._onnx.overflow import run_checked

_MULTIPLY_ADDS_PER_VALUE = 16


class OverBudget(Exception):
    """Not a fault of the op, which may yet run elsewhere."""


class _BudgetDevice(DryRunDevice):
    """A DryDevice whose limits can be told from an op's refusals."""

    work = 0

    def _charge(self, values: int, multiply_adds: int = 0) -> None:
        self.work += values + multiply_adds // _MULTIPLY_ADDS_PER_VALUE
        try:
            super()._charge(values, multiply_adds)
        except InvalidRequest:
            raise OverBudget from None

    def allocate(self, size: int) -> Any:
        try:
            return super().allocate(size)
        except InvalidRequest:
            raise OverBudget from None


def placeholder(dry: Backend, shape: Shape, dtype: np.dtype[Any], strides: Shape = ()) -> Array:
    """Return an array that does not count against a DryDevice's limit."""
    view = dry.kernels.allocate(0), 0, CODES[dtype], shape, strides or compact_strides(shape)
    return Array(dry, view)


def _unbroadcast_key(strides: Shape) -> tuple[Any, ...]:
    return (..., *(slice(None if stride else 1) for stride in strides))


def unbroadcast_host(values: NDArray[Any]) -> NDArray[Any]:
    """Return what a broadcast array repeats."""
    return np.asarray(values[_unbroadcast_key(values.strides)])


def to_backend(backend: Backend, values: NDArray[Any]) -> Array:
    """Upload an array. A broadcast one stays so."""
    unique = unbroadcast_host(values)
    sent = upload(backend, unique)
    return sent if unique.shape == values.shape else sent.broadcast_to(values.shape)


def unbroadcast(x: Array) -> Array:
    """As `unbroadcast_host`, for an array on a backend."""
    return x._slice(_unbroadcast_key(x.strides))


def _download(x: Array) -> NDArray[Any]:
    unique = unbroadcast(x).numpy()
    return unique if unique.shape == x.shape else np.broadcast_to(unique, x.shape)


class Budget:
    """`work` is in values read and written, and `room` in bytes of results."""

    def __init__(self, work: int, nbytes: int) -> None:
        self._work, self._nbytes = work, nbytes

    def spend(self, work: int, nbytes: int = 0) -> None:
        if work > self._work or nbytes > self._nbytes:
            raise OverBudget
        self._work -= work
        self._nbytes -= nbytes

    def run(self, node: Node, inputs: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]]:
        def operands(convert: Callable[[NDArray[Any]], Array]) -> list[Any]:
            return [
                each if each is None or at in node.op.on_host else convert(each)
                for at, each in enumerate(inputs)
            ]

        self.spend(sum(each.size for each in inputs if each is not None))
        device = _BudgetDevice(
            Limits(self._nbytes, self._work, self._work * _MULTIPLY_ADDS_PER_VALUE)
        )
        dry, cpu = Backend("dry", device), backend_of("cpu")
        outputs = node.op.run(
            operands(lambda each: placeholder(dry, each.shape, each.dtype)), node.attributes
        )
        self.spend(device.work, sum(each.nbytes for each in outputs))
        if outputs[0]._backend is dry:
            outputs = run_checked(
                node.op, operands(lambda each: to_backend(cpu, each)), node.attributes
            )
        return [_download(each) for each in outputs]
