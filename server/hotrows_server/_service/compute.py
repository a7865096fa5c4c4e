"""This module runs dense ops and models for a caller whose arrays are in this process.

An input is an array, None, the number of a read op, or a range of such numbers for a `Stack`.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from hotrows._common.arrays import Array
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.array_references import describe
from hotrows_server._models.short_work import LongRequest
from hotrows_server._native import Reads, cancel_after
from hotrows_server._service.retry import retry_if_stale, seconds_until
from hotrows_server._store import Store

_T = TypeVar("_T")


def attempt(run: Callable[..., _T], validate: Callable[..., Any], *args: Any) -> _T:
    """Call `run` with the results of `validate(*args)`, the last of which is the read ops."""
    *request, reads = validate(*args)
    try:
        return run(*request, reads)
    finally:
        if reads is not None:  # Otherwise an error's traceback would keep their queue slot.
            reads.close()


def _until(deadline: float, *args: Any) -> Any:
    """Call `attempt` until it is not stale, and stop its dense work at the deadline."""
    cancel_after(deadline - time.monotonic())
    try:
        return retry_if_stale(attempt, *args)
    finally:
        cancel_after(math.inf)


def compute(
    store: Store, operator: pb.Operator, inputs: list[Input], deadline: float
) -> list[Array]:
    """Run an op on arrays in this process. The outputs are on the GPU if any input is."""
    compute_runner = store.compute_runner

    def run(given: list[Any], on_gpu: bool, reads: Reads | None) -> Any:
        return compute_runner.run(compute_runner.check(operator, given, reads, deadline))[1], on_gpu

    outputs, on_gpu = _until(deadline, run, _validate_arrays, store, inputs, deadline)
    return [
        gpu_arrays.share(each, compute_runner.gpu) if on_gpu else each.numpy() for each in outputs
    ]


def run_model(
    store: Store, name: str, inputs: dict[str, Input], deadline: float
) -> tuple[dict[str, Array], int]:
    """Run a model on arrays in this process. The outputs are on the GPU if any input is."""

    def run(given: list[Any], on_gpu: bool, reads: Reads | None) -> Any:
        request = name, dict(zip(inputs, given, strict=True)), reads, deadline
        try:
            return store.runner.run(*request, only_short=True, to_gpu=on_gpu), on_gpu
        except LongRequest:
            pass  # The long run comes after this block, so that its errors are not chained.
        return store.runner.run(*request, only_short=False, to_gpu=on_gpu), on_gpu

    (outputs, version), on_gpu = _until(
        deadline, run, _validate_arrays, store, inputs.values(), deadline, True
    )
    if on_gpu:
        outputs = {
            key: gpu_arrays.share(each, store.compute_runner.gpu) for key, each in outputs.items()
        }
    return outputs, version


def _validate_arrays(
    store: Store, inputs: Iterable[Input], deadline: float, may_defer: bool = False
) -> tuple[list[Any], bool, Reads | None]:
    """Return the inputs with read ops numbered, whether any array is on the GPU, and the reads."""
    plans: list[Plan] = []
    given: list[Any] = []
    arrays_on_gpu = False
    for each in inputs:
        if isinstance(each, Plan):
            given.append(len(plans))
            plans.append(each)
        elif isinstance(each, list):
            given.append(range(len(plans), len(plans) + len(each)))
            plans += each
        else:
            given.append(each)
            arrays_on_gpu |= each is not None and type(each) is not np.ndarray
    if not plans:
        return given, arrays_on_gpu, None
    references, on_gpu = describe(plans)
    if on_gpu:
        gpu_arrays.wait_for_caller(store.compute_runner.gpu)
    reads = store.engine.validate_reads(references, seconds_until(deadline), may_defer)
    return given, on_gpu or arrays_on_gpu, reads
