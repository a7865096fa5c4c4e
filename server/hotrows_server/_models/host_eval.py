"""This module runs ops on the host, for constant folding and for arithmetic on shapes.

A budget bounds the time and the memory that a model can take in this way.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import CODES
from hotrows_server._models.graph import Node
from hotrows_server.dense._array import Array, upload
from hotrows_server.dense._backends import Backend, backend_of
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits
from hotrows_server.dense._layout import Shape, compact_strides
from hotrows_server.dense._onnx.overflow import run_checked

_Values = TypeVar("_Values", Array, NDArray[Any])
_MULTIPLY_ADDS_PER_VALUE = 16  # This many multiply-adds cost as much as one read or write.


class OverBudget(Exception):
    """`OverBudget` means that an op costs too much for the host. It may still run on the device."""


class _BudgetDevice(DryRunDevice):
    """A `_BudgetDevice` is a dry run that raises OverBudget, not InvalidRequest, at a limit."""

    limit_error = OverBudget
    work = 0

    def _charge(self, values: int, multiply_adds: int = 0) -> None:
        self.work += values + multiply_adds // _MULTIPLY_ADDS_PER_VALUE
        super()._charge(values, multiply_adds)


def placeholder(dry: Backend, shape: Shape, dtype: np.dtype[Any], strides: Shape = ()) -> Array:
    """Return a dry-run array that does not count towards the memory limit."""
    view = dry.kernels.allocate(0), 0, CODES[dtype], shape, strides or compact_strides(shape)
    return Array(dry, view)


def without_repeats(values: _Values) -> _Values:
    """Return a view of an array in which each broadcast axis has an extent of 1."""
    return values[(..., *(slice(None if stride else 1) for stride in values.strides))]


def to_backend(backend: Backend, values: NDArray[Any]) -> Array:
    """Upload an array. A broadcast array stays broadcast, so its repeats take no memory."""
    unique = without_repeats(values)
    sent = upload(backend, unique)
    return sent if unique.shape == values.shape else sent.broadcast_to(values.shape)


def _download(x: Array) -> NDArray[Any]:
    unique = without_repeats(x).numpy()
    return unique if unique.shape == x.shape else np.broadcast_to(unique, x.shape)


class Budget:
    """A `Budget` runs nodes on the host until their total cost reaches a limit.

    `work` counts the values read and written, and `nbytes` the bytes of the results.
    """

    def __init__(self, work: int, nbytes: int) -> None:
        self._work, self._nbytes = work, nbytes

    def spend(self, work: int, nbytes: int = 0) -> None:
        if work > self._work or nbytes > self._nbytes:
            raise OverBudget
        self._work -= work
        self._nbytes -= nbytes

    def run(self, node: Node, inputs: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]]:
        """Run a node on the CPU, after a dry run has shown that the budget covers it."""

        def operands(convert: Callable[[NDArray[Any]], Array]) -> list[Any]:
            return [
                each if each is None or at in node.op.on_host else convert(each)
                for at, each in enumerate(inputs)
            ]

        self.spend(sum(each.size for each in inputs if each is not None))
        limits = DryRunLimits(self._nbytes, self._work, self._work * _MULTIPLY_ADDS_PER_VALUE)
        device = _BudgetDevice(limits)
        dry, cpu = Backend("dry", device), backend_of("cpu")
        outputs = node.op.run(
            operands(lambda each: placeholder(dry, each.shape, each.dtype)), node.attributes
        )
        self.spend(device.work, sum(each.nbytes for each in outputs))
        # An op whose inputs all stay on the host has already computed its result on the CPU.
        if outputs[0]._backend is dry:
            outputs = run_checked(
                node.op, operands(lambda each: to_backend(cpu, each)), node.attributes
            )
        return [_download(each) for each in outputs]
