"""This module validates and runs the single ops of the `compute` call, for every transport."""

import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotrows import InvalidRequest, Timeout
from hotrows._common.arrays import to_host
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._models.read_buffers import ReadBuffers, addresses
from hotrows_server._models.short_work import CPU_SHORT_LIMITS, GPU_SHORT_LIMITS, ShortDryRun
from hotrows_server._models.slicing import MAX_UNSLICED_VALUES, rebound, sliced
from hotrows_server._native import Engine, Reads
from hotrows_server.dense import _onnx
from hotrows_server.dense._array import Array, empty, import_array
from hotrows_server.dense._backends import Backend, open_backend
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDNN, Library
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits
from hotrows_server.dense._errors import error_context
from hotrows_server.dense._onnx.overflow import run_checked

# Long requests run one at a time, so these limits also bound how long one keeps the next waiting.
# Each pair is the number of values read and written, and the number of multiply-adds.
_GPU_LIMITS, _CPU_LIMITS = (2**33, 2**40), (2**31, 2**37)
_MAX_KERNELS = 2**18  # Compiling a model takes time for each kernel, however small.
# An op may use as much memory as this many of the largest messages, but at least 1 GiB.
_MEMORY_LIMIT_MESSAGES, _MIN_MEMORY_LIMIT = 4, 1 << 30


class ValidatedOp(NamedTuple):
    """A `ValidatedOp` holds an op that has passed its dry run, with all that it needs to run."""

    op: _onnx.Op
    attributes: dict[str, Any]
    # Each input is an array, None, the index of a read op, or the range of read ops in a Stack.
    inputs: Sequence[Any]
    reads: Reads | None
    deadline: float
    reply_bytes: int
    values: int  # The values that the op reads and writes.


def _attributes(operator: pb.Operator) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, attribute in operator.attributes.items():
        kind = attribute.WhichOneof("value")
        value = None if kind is None else getattr(attribute, kind)
        plain[name] = tuple(attribute.integers.values) if kind == "integers" else value
    return plain


class ComputeRunner:
    """A `ComputeRunner` runs an engine's dense ops on a separate stream. It is thread-safe."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.gpu = None if engine.device == "cpu" else int(engine.device.partition(":")[2])
        memory_limit = max(_MEMORY_LIMIT_MESSAGES * engine.max_message_bytes, _MIN_MEMORY_LIMIT)
        self.limits = DryRunLimits(
            memory_limit, *(_CPU_LIMITS if self.gpu is None else _GPU_LIMITS), _MAX_KERNELS
        )
        self.short_limits = CPU_SHORT_LIMITS if self.gpu is None else GPU_SHORT_LIMITS
        self._backend: Backend | None = None
        self._open_lock = threading.Lock()

    @property
    def backend(self) -> Backend:
        """The backend. It is opened on first use, as loading kernels briefly stalls the GPU."""
        with self._open_lock:
            if self._backend is None:
                self._backend = open_backend(self.gpu, self.engine)
            return self._backend

    def runs_on(self, library: Library) -> str:
        """Return the library's name if it is in use, and "built-in" otherwise."""
        if self.gpu is None:
            return "built-in"
        backend = self._backend
        absent = not library.files() if backend is None else backend.why_unused(library)
        return "built-in" if absent else library.name

    def report_libraries(self) -> None:
        self.backend.warn_if_unused(CUBLASLT)
        self.backend.warn_if_unused(CUDNN)

    def dry_run_device(self, only_short: bool) -> DryRunDevice:
        if only_short:
            return ShortDryRun(self.limits, self.short_limits, self.gpu)
        return DryRunDevice(self.limits)

    def check(
        self,
        operator: pb.Operator,
        inputs: Sequence[Any],
        reads: Reads | None,
        deadline: float,
        only_short: bool = False,
    ) -> ValidatedOp:
        """Validate an op with a dry run, which finds bad shapes and excess cost without memory.

        With `only_short`, this raises LongRequest for a valid op that is not short.
        """
        op, attributes = _onnx.find(operator.name), _attributes(operator)
        op.check(inputs, attributes)
        inputs = [
            to_host(each) if at in op.on_host and hasattr(each, "shape") else each
            for at, each in enumerate(inputs)
        ]
        dry = Backend("dry", device := self.dry_run_device(only_short))
        rows = ReadBuffers(dry, [] if reads is None else reads.results())
        placeholders = []
        for at, each in enumerate(inputs):
            with error_context(f"{op.name}: with input {at}"):
                if type(each) in (int, range):
                    each = rows.allocate(each)
                elif each is not None and at not in op.on_host:
                    each = empty(dry, each.shape, each.dtype)
            placeholders.append(each)
        size = self.check_reply(op.name, op.run(placeholders, attributes))
        if isinstance(device, ShortDryRun):
            device.check_short()
            self.short_limits.check_reads(reads)
        return ValidatedOp(op, attributes, inputs, reads, deadline, size, device.values)

    def run(self, work: ValidatedOp) -> tuple[int, tuple[Array, ...]]:
        """Return the version that was read, and the outputs, whose kernels may still be running."""
        if time.monotonic() >= work.deadline:
            raise Timeout("the op's time ran out before it started; allow a longer timeout")
        backend = self.backend
        version, given = self._read(work)
        inputs = [
            each if each is None or at in work.op.on_host else _on_backend(backend, each)
            for at, each in enumerate(given)
        ]
        if work.values > MAX_UNSLICED_VALUES:
            backend = sliced(backend)
            inputs = [rebound(each, backend) for each in inputs]
        # An op whose inputs are all on the host may leave its result on the CPU.
        outputs = [x._moved_to(backend) for x in run_checked(work.op, inputs, work.attributes)]
        # A result must not alias the caller's memory, or be a view of a larger array.
        return version, tuple(x.copy() if _is_alias(x) else x.compact() for x in outputs)

    def _read(self, work: ValidatedOp) -> tuple[int, Sequence[Any]]:
        """Run the read ops. Return the version, and the inputs with the rows filled in."""
        if work.reads is None:
            return self.engine.version, work.inputs
        rows = ReadBuffers(self.backend, work.reads.results())
        inputs = [rows.allocate(x) if type(x) in (int, range) else x for x in work.inputs]
        # Earlier ops may still be using the memory that the reads write to.
        self.backend.kernels.synchronize()
        version = work.reads.run(addresses(rows.targets()))
        rows.broadcast_single_rows()
        return version, inputs

    def check_reply(self, what: str, outputs: Sequence[Array]) -> int:
        """Return the outputs' size in bytes, and reject them if a message cannot hold them."""
        size, limit = sum(each.nbytes for each in outputs), self.engine.max_message_bytes
        if size > limit:
            raise InvalidRequest(
                f"{what}: the result of shape {max(outputs, key=lambda x: x.nbytes).shape} takes "
                f"{size / 2**20:,.1f} MiB, over the limit of {limit >> 20:,} MiB; split the batch, "
                "or raise the server's --max-message-mib"
            )
        return size


def _on_backend(backend: Backend, values: Any) -> Array:
    read = isinstance(values, Array) and values._backend is backend
    return values if read else import_array(values, backend)


def _is_alias(x: Array) -> bool:
    buffer = x._view[0]
    return bool(buffer.shared or buffer.nbytes > x.nbytes)
