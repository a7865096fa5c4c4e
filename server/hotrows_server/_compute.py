"""Checks and runs `compute`'s ops, whichever transport brought them."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotrows import InvalidRequest, Timeout
from hotrows._arrays import dense_values, to_host
from hotrows._dtypes import BOOL, FLOATS
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._native import Engine, Reads
from hotrows_server.dense import _onnx
from hotrows_server.dense._array import Array, adopt, empty
from hotrows_server.dense._backends import Backend, open_backend
from hotrows_server.dense._backends.dry_run import DryDevice, Limits
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDNN, Library

# An op cannot be stopped once it has started, so these keep each to a few seconds on a small
# device: values read and written, and multiply-adds.
_GPU_WORK, _CPU_WORK = (2**33, 2**40), (2**31, 2**37)
_HELD_MESSAGES, _LEAST_HELD_BYTES = 4, 1 << 30


class Work(NamedTuple):
    """An op that has passed its checks."""

    op: _onnx.Op
    attributes: dict[str, Any]
    inputs: Sequence[Any]  # Each is an array, None, or the number of a read op.
    reads: Reads | None
    deadline: float
    reply_bytes: int


def _attributes(operator: pb.Operator) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, attribute in operator.attributes.items():
        kind = attribute.WhichOneof("value")
        value = None if kind is None else getattr(attribute, kind)
        plain[name] = tuple(attribute.integers.values) if kind == "integers" else value
    return plain


class Computer:
    """An engine's dense work, on a stream of its own. Safe to call from any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.gpu = None if engine.device == "cpu" else int(engine.device.partition(":")[2])
        held = max(_HELD_MESSAGES * engine.max_message_bytes, _LEAST_HELD_BYTES)
        self._limits = Limits(held, *(_CPU_WORK if self.gpu is None else _GPU_WORK))
        self._backend: Backend | None = None
        self._opening = threading.Lock()

    @property
    def backend(self) -> Backend:
        """Opened at its first use, which loads kernels, and so stalls the whole GPU a moment."""
        with self._opening:
            if self._backend is None:
                self._backend = open_backend(self.gpu, self._engine)
            return self._backend

    def runs_on(self, library: Library) -> str:
        if self.gpu is None:
            return "built-in"
        absent = not library.files() if self._backend is None else self._backend.why_not(library)
        return "built-in" if absent else library.name

    def report_libraries(self) -> None:
        self.backend.report(CUBLASLT)
        self.backend.report(CUDNN)

    def check(
        self, operator: pb.Operator, inputs: Sequence[Any], reads: Reads | None, deadline: float
    ) -> Work:
        """Run the op on arrays that have no memory, to learn all that could refuse it."""
        op, attributes = _onnx.find(operator.name), _attributes(operator)
        op.check(inputs, attributes)
        inputs = [
            to_host(each) if at in op.on_host and hasattr(each, "shape") else each
            for at, each in enumerate(inputs)
        ]
        dry = Backend("dry", DryDevice(self._limits))
        results = [] if reads is None else reads.results()
        stand_ins = []
        for at, each in enumerate(inputs):
            try:
                if type(each) is int:
                    each = empty(dry, tuple(results[each][0]), FLOATS[results[each][1]])
                elif each is not None and at not in op.on_host:
                    each = empty(dry, each.shape, each.dtype)
            except InvalidRequest as error:
                raise InvalidRequest(f"{op.name}: with input {at}, {error}") from None
            stand_ins.append(each)
        outputs = op.run(stand_ins, attributes)
        size, limit = sum(each.nbytes for each in outputs), self._engine.max_message_bytes
        if size > limit:
            raise InvalidRequest(
                f"{op.name}: the result of shape {outputs[0].shape} takes {size / 2**20:,.1f} MiB, "
                f"over the limit of {limit >> 20:,} MiB; split the batch, or raise the server's "
                "--max-message-mib"
            )
        return Work(op, attributes, inputs, reads, deadline, size)

    def run(self, work: Work) -> tuple[int, tuple[Array, ...]]:
        """Return the version that was read, and the outputs, which may still be in the making."""
        if time.monotonic() >= work.deadline:
            raise Timeout("the op's time ran out before it started; allow a longer timeout")
        backend = self.backend
        version, rows = self._read(work.reads)
        inputs = [
            rows[each]
            if type(each) is int
            else each
            if each is None or at in work.op.on_host
            else adopt(each, backend)
            for at, each in enumerate(work.inputs)
        ]
        outputs = work.op.run(inputs, work.attributes)
        # The caller's own memory is not to come back as a result, nor a view of a larger array.
        return version, tuple(each.copy() if _borrows(each) else each.compact() for each in outputs)

    def _read(self, reads: Reads | None) -> tuple[int, list[Array]]:
        if reads is None:
            return self._engine.version, []
        backend = self.backend
        arrays = [
            (empty(backend, tuple(shape), FLOATS[dtype]), empty(backend, (ids,), BOOL))
            for shape, dtype, ids in reads.results()
        ]
        backend.kernels.synchronize()  # Earlier ops may still be using that memory.
        addresses = [
            (rows._view[0].address, found._view[0].address if found.size else 0)
            for rows, found in arrays
        ]
        return reads.run(addresses), [rows for rows, _ in arrays]


def _borrows(x: Array) -> bool:
    buffer = x._view[0]
    return bool(buffer.shared or buffer.nbytes > x.nbytes)


def array_of(position: int, dtype: np.dtype[Any], shape: Sequence[int], data: Any) -> Any:
    """Return a view of a message's bytes, which the engine has checked against the shape."""
    what = f"the values of input {position}"
    if math.prod(filter(None, shape)) > 2**56:  # It has no values, yet NumPy could not shape it.
        raise InvalidRequest(f"{what} are of a shape over the limit of 2^56 values")
    values = np.frombuffer(data, dtype).reshape(shape)
    return dense_values(what, values, to_host)
