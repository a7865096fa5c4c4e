"""This module tells short dense requests from long ones, so that the short ones can pass.

A request starts as a short one. If it turns out to be long, it raises `LongRequest` before it has
read a row or run a kernel, and its caller starts it again in turn with the other long requests.
"""

import math
from typing import Any, NamedTuple

from hotrows_server._models.slicing import matmul_work
from hotrows_server._native import Reads
from hotrows_server.dense._backends.kernel_args import View
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits


class LongRequest(Exception):
    """`LongRequest` says that a request is too much work to run among the short ones."""


class ShortLimits(NamedTuple):
    """`ShortLimits` bounds a short request, so that it takes milliseconds."""

    values: int  # This applies to the kernels, and separately to the read ops.
    multiply_adds: int
    kernels: int = 4096
    # A short request runs beside a long one, so this much memory is needed in addition.
    peak_bytes: int = 256 << 20

    def check_reads(self, reads: Reads | None) -> None:
        if reads is not None and reads.values() > self.values:
            raise LongRequest


GPU_SHORT_LIMITS, CPU_SHORT_LIMITS = ShortLimits(2**31, 2**37), ShortLimits(2**24, 2**30)
# On the CPU, each matrix of a batch takes about as long as this many more multiply-adds.
_CPU_MATRIX_WORK = 1 << 10


class ShortDryRun(DryRunDevice):
    """A `ShortDryRun` is a dry-run device that also finds out whether a request is short.

    Call `check_short` after the dry run. A request that is invalid has then been rejected already,
    without waiting for its turn among the long ones.
    """

    def __init__(self, limits: DryRunLimits, short: ShortLimits, gpu: int | None) -> None:
        super().__init__(limits)
        self._short, self._on_gpu = short, gpu is not None
        self._work = 0  # The multiply-adds, weighted by the time that they take.

    def _charge(self, values: int, multiply_adds: int = 0) -> None:
        super()._charge(values, multiply_adds)
        if self._kernels > self._short.kernels:  # The rest of the dry run could itself be long.
            raise LongRequest

    def matmul(self, out: View, a: View, b: View, *options: Any) -> None:
        super().matmul(out, a, b)
        if self._on_gpu:
            self._work += matmul_work(out, b, tf32=options[-1])
        else:
            self._work += math.prod(out[3]) * a[3][2] + out[3][0] * _CPU_MATRIX_WORK

    def convolve(self, out: View, x: View, w: View, window: Any, groups: int, _: bool) -> bool:
        self._work += math.prod(out[3]) * math.prod(w[3][1:])
        return super().convolve(out, x, w, window, groups, _)

    def check_short(self) -> None:
        short = self._short
        if (
            self.values > short.values
            or self._work > short.multiply_adds
            or self.peak_bytes > short.peak_bytes
        ):
            raise LongRequest
