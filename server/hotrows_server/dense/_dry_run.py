"""This module provides the dry-run device, which has no memory and runs no kernels.

An op on this device gives the shapes, the errors and the cost that it would have on a real device.
There is therefore no separate code for shapes or costs that could disagree with the op.
"""

import math
from typing import Any, NamedTuple

from hotrows import InvalidRequest
from hotrows._common.dtypes import DENSE
from hotrows_server._native import check_cancelled
from hotrows_server.dense._backends.kernel_args import View
from hotrows_server.dense._networks.convolution import chunk_positions


class DryRunLimits(NamedTuple):
    """`DryRunLimits` bounds the memory and the work of a dry run."""

    peak_bytes: int
    values: int  # The values read or written, counting every access.
    multiply_adds: int
    kernels: float = math.inf


class _Buffer:
    """A `_Buffer` has no memory, but counts towards the device's allocated bytes while it lives."""

    address, read_only, shared = 0, False, False

    def __init__(self, device: "DryRunDevice", size: int) -> None:
        self._device, self.nbytes = device, size
        device.allocated += size

    def __del__(self) -> None:
        self._device.allocated -= self.nbytes


def _size(view: View | None) -> int:
    return 0 if view is None else math.prod(view[3])


class DryRunDevice:
    """A `DryRunDevice` adds up the cost of kernels, and raises `limit_error` at a limit."""

    limit_error: type[Exception] = InvalidRequest
    out_of_memory = False  # Whether an allocation has been over the limit.

    def __init__(self, limits: DryRunLimits) -> None:
        self._limits = limits
        self.allocated = self.peak_bytes = self.values = self._multiply_adds = self._kernels = 0

    def _charge(self, values: int, multiply_adds: int = 0) -> None:
        check_cancelled()
        if (kernels := self._kernels + 1) > self._limits.kernels:
            raise self.limit_error(
                f"the work is {kernels:,} kernels or more, over the limit of "
                f"{self._limits.kernels:,}; split the model"
            )
        self._kernels = kernels
        self.values += values
        self._multiply_adds += multiply_adds
        for spent, limit, unit in (
            (self._multiply_adds, self._limits.multiply_adds, "multiply-adds"),
            (self.values, self._limits.values, "reads and writes of values"),
        ):
            if spent > limit:
                raise self.limit_error(
                    f"the work is {spent:,} {unit} or more, over the limit of {limit:,}; "
                    "split the batch"
                )

    def allocate(self, size: int) -> _Buffer:
        if (needed := self.allocated + size) > self._limits.peak_bytes:
            self.out_of_memory = True
            raise self.limit_error(
                f"its arrays would take {needed / 2**20:,.0f} MiB or more, "
                f"over the limit of {self._limits.peak_bytes >> 20:,} MiB; split the batch"
            )
        if needed > self.peak_bytes:
            self.peak_bytes = needed
        return _Buffer(self, size)

    def upload(self, to: View, address: int) -> None:
        to[0].nbytes = 0  # The bytes stay counted, because a model's program keeps what it uploads.

    def map(self, op: object, out: View, *inputs: View) -> None:
        self._charge(_size(out) * (1 + len(inputs)))

    def reduce(self, op: object, out: View, values: View) -> None:
        self._charge(_size(out) + _size(values))

    def matmul(self, out: View, a: View, b: View, *_: object) -> None:
        self._charge(_size(out) + _size(a) + _size(b), _size(out) * a[3][2])

    def rows(self, out: View, values: View, rows: View, ends: View | None) -> None:
        self._charge(2 * _size(out) + _size(rows))

    def _padded(self, x: View, window: Any) -> _Buffer:
        extents = map(sum, zip(x[3][2:], window.before, window.after, strict=True))
        size = math.prod((*x[3][:2], *extents)) if any(window.before + window.after) else 0
        buffer = self.allocate(size * DENSE[x[2]].itemsize)
        self._charge(size)
        return buffer

    # `convolve` and `pool` are charged the cost of their fallbacks, which use the kernels above.

    def convolve(self, out: View, x: View, w: View, window: Any, groups: int, _: bool) -> bool:
        self._padded(x, window)
        filters, depth = w[3][0], math.prod(w[3][1:])
        positions = _size(out) // filters
        chunk = chunk_positions(w[3], groups, DENSE[x[2]].itemsize, on_gpu=False)
        reads = positions * groups * depth + -(-positions // chunk) * _size(w)
        self._charge(_size(out) + reads, _size(out) * depth)
        return True

    def pool(self, kind: int, out: View, x: View, window: Any) -> bool:
        padded = self._padded(x, window)
        if kind:  # Any kind but 0 is an average, which needs sums and counts in float32.
            self.allocate(4 * (_size(out) + 2 * math.prod(out[3][2:])))
        del padded
        self._charge(_size(out) * (1 + math.prod(window.size)))
        return True

    def _decline(self, *_: object) -> bool:
        return False

    normalise = activate = _decline
