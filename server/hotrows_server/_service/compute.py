"""This module implements Compute and RunModel, for serialised requests and for in-process arrays.

An input is an array, None, the number of a read op, or a range of such numbers for a `Stack`. The
two forms of a request differ in how their inputs are validated and how their outputs are returned.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.arrays import Array, dense_values, to_host
from hotrows._common.dtypes import CODES, DTYPES
from hotrows._common.formatting import brief
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.array_references import describe
from hotrows_server._native import Reads, compute_reply
from hotrows_server._service.admin import parse
from hotrows_server._service.retry import retry_if_stale, seconds_until
from hotrows_server._store import Store
from hotrows_server.dense._layout import MAX_VALUES

_T = TypeVar("_T")
_DTYPES = DTYPES | {pb.DTYPE_UINT32: np.dtype(np.uint32)}

Message = bytes | memoryview
# This callback records how many seconds the named op or model took.
Observe = Callable[[str, float], None]
# This callback reserves room in the queue for a reply of the given bytes, or raises Overloaded.
ReserveReply = Callable[[int], None]


def _attempt(run: Callable[..., _T], validate: Callable[..., Any], *args: Any) -> _T:
    """Call `run` with the results of `validate(*args)`, the last of which is the read ops."""
    *request, reads = validate(*args)
    try:
        return run(*request, reads)
    finally:
        if reads is not None:  # Otherwise an error's traceback would keep their queue slot.
            reads.close()


def answer_compute(
    store: Store, observe: Observe, message: Message, deadline: float, reserve: ReserveReply
) -> bytes:
    """Run a serialised ComputeRequest, and return the serialised ComputeReply."""

    def validate() -> tuple[Any, ...]:
        return store.engine.validate_compute(message, deadline - time.monotonic())

    def run(operator: bytes, given: list[Any], reads: Reads | None) -> bytes:
        inputs = [_decode_input(at, each) for at, each in enumerate(given)]
        work = store.compute_runner.check(parse(pb.Operator, operator), inputs, reads, deadline)
        reserve(work.reply_bytes)
        began = time.perf_counter()
        version, outputs = store.compute_runner.run(work)
        arrays = [each.numpy() for each in outputs]
        observe(work.op.name, time.perf_counter() - began)
        return _encode_outputs(version, arrays)

    return retry_if_stale(_attempt, run, validate)


def answer_run_model(
    store: Store,
    observe: Observe,
    message: Message,
    deadline: float,
    reserve: ReserveReply,
    nonblocking: bool = False,
) -> bytes:
    """Run a serialised RunModelRequest, and return the serialised RunModelReply.

    With `nonblocking`, raise `WouldBlock` rather than wait, compile, or repeat a slow run.
    """

    def validate() -> tuple[Any, ...]:
        return store.engine.validate_run(message, deadline - time.monotonic())

    def run(model: bytes, names: list[bytes], given: list[Any], reads: Reads | None) -> Any:
        try:
            name, keys = model.decode(errors="replace"), [each.decode() for each in names]
        except UnicodeDecodeError:
            raise InvalidRequest("malformed message: an input's name is not UTF-8") from None
        inputs = {key: _decode_input(key, each) for key, each in zip(keys, given, strict=True)}
        if len(inputs) < len(keys):
            raise InvalidRequest("malformed message: it names an input twice")
        began = time.perf_counter()
        result = store.runner.run(name, inputs, reads, deadline, nonblocking=nonblocking)
        observe(name, time.perf_counter() - began)
        return result

    outputs, version = retry_if_stale(_attempt, run, validate)
    reserve(sum(each.nbytes for each in outputs.values()))
    # Protobuf merges concatenated messages, and RunModelReply starts with ComputeReply's fields.
    names = pb.RunModelReply(names=outputs).SerializeToString()
    return _encode_outputs(version, outputs.values()) + names


def _decode_input(label: object, given: Any) -> Any:
    """Turn a (dtype, shape, bytes) input into a view of its bytes, and leave other inputs alone."""
    if not isinstance(given, tuple):
        return given
    code, shape, data = given  # The engine has already compared the bytes with the shape.
    what = f"the values of input {brief(label)}"
    # An array with a zero extent has no bytes, but NumPy still limits its other extents.
    if math.prod(filter(None, shape)) > MAX_VALUES:
        raise InvalidRequest(f"{what} are of a shape over the limit of 2^56 values")
    return dense_values(what, np.frombuffer(data, _DTYPES[code]).reshape(shape), to_host)


def _encode_outputs(version: int, arrays: Iterable[NDArray[Any]]) -> bytes:
    references = [(CODES[a.dtype], a.shape, a.ctypes.data, a.nbytes) for a in arrays]
    return compute_reply(version, references)


def compute(
    store: Store, operator: pb.Operator, inputs: list[Input], deadline: float
) -> list[Array]:
    """Run an op on arrays in this process. The outputs are on the GPU if any input is."""
    compute_runner = store.compute_runner

    def run(given: list[Any], on_gpu: bool, reads: Reads | None) -> Any:
        return compute_runner.run(compute_runner.check(operator, given, reads, deadline))[1], on_gpu

    outputs, on_gpu = retry_if_stale(_attempt, run, _validate_arrays, store, inputs, deadline)
    return [
        gpu_arrays.share(each, compute_runner.gpu) if on_gpu else each.numpy() for each in outputs
    ]


def run_model(
    store: Store, name: str, inputs: dict[str, Input], deadline: float
) -> tuple[dict[str, Array], int]:
    """Run a model on arrays in this process. The outputs are on the GPU if any input is."""

    def run(given: list[Any], on_gpu: bool, reads: Reads | None) -> Any:
        named = dict(zip(inputs, given, strict=True))
        return store.runner.run(name, named, reads, deadline, to_gpu=on_gpu), on_gpu

    (outputs, version), on_gpu = retry_if_stale(
        _attempt, run, _validate_arrays, store, inputs.values(), deadline, True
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
