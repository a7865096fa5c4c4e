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
from hotrows_server.dense._dry_run import DryDevice, Limits
from hotrows_server.dense._layout import Shape, compact_strides
from hotrows_server.dense._onnx.overflow import run_checked

_MULTIPLY_ADDS_PER_VALUE = 16


class TooCostly(Exception):
    """Not a fault of the op, which may yet run elsewhere."""


class _Meter(DryDevice):
    """A DryDevice whose limits can be told from an op's refusals."""

    work = 0

    def _spend(self, values: int, multiply_adds: int = 0) -> None:
        self.work += values + multiply_adds // _MULTIPLY_ADDS_PER_VALUE
        try:
            super()._spend(values, multiply_adds)
        except InvalidRequest:
            raise TooCostly from None

    def allocate(self, size: int) -> Any:
        try:
            return super().allocate(size)
        except InvalidRequest:
            raise TooCostly from None


def stand_in(dry: Backend, shape: Shape, dtype: np.dtype[Any], strides: Shape = ()) -> Array:
    """Return an array that does not count against a DryDevice's limit."""
    view = dry.kernels.allocate(0), 0, CODES[dtype], shape, strides or compact_strides(shape)
    return Array(dry, view)


def _once(strides: Shape) -> tuple[Any, ...]:
    return (..., *(slice(None if stride else 1) for stride in strides))


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Return what a broadcast array repeats."""
    return np.asarray(values[_once(values.strides)])


def send(backend: Backend, values: NDArray[Any]) -> Array:
    """Upload an array. A broadcast one stays so."""
    once = distinct(values)
    sent = upload(backend, once)
    return sent if once.shape == values.shape else sent.broadcast_to(values.shape)


def unbroadcast(x: Array) -> Array:
    """As `distinct`, for an array on a backend."""
    return x._slice(_once(x.strides))


def _fetch(x: Array) -> NDArray[Any]:
    once = unbroadcast(x).numpy()
    return once if once.shape == x.shape else np.broadcast_to(once, x.shape)


class Budget:
    """`work` is in values read and written, and `room` in bytes of results."""

    def __init__(self, work: int, room: int) -> None:
        self._work, self._room = work, room

    def spend(self, work: int, room: int = 0) -> None:
        if work > self._work or room > self._room:
            raise TooCostly
        self._work -= work
        self._room -= room

    def run(self, node: Node, inputs: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]]:
        def operands(place: Callable[[NDArray[Any]], Array]) -> list[Any]:
            return [
                each if each is None or at in node.op.on_host else place(each)
                for at, each in enumerate(inputs)
            ]

        self.spend(sum(each.size for each in inputs if each is not None))
        meter = _Meter(Limits(self._room, self._work, self._work * _MULTIPLY_ADDS_PER_VALUE))
        dry, cpu = Backend("dry", meter), backend_of("cpu")
        outputs = node.op.run(
            operands(lambda each: stand_in(dry, each.shape, each.dtype)), node.attributes
        )
        self.spend(meter.work, sum(each.nbytes for each in outputs))
        if outputs[0]._backend is dry:
            outputs = run_checked(node.op, operands(lambda each: send(cpu, each)), node.attributes)
        return [_fetch(each) for each in outputs]
