"""This module compiles a model for one set of input shapes, and replays it.

Compiling makes a dry run, records the kernels, plans their memory and, on a GPU, captures them as
CUDA graphs. Most programs need only one or two, but a long one has a graph for each slice.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest, OutOfMemory
from hotrows._common.arrays import to_host
from hotrows._common.dtypes import BOOL
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._models.model import Model
from hotrows_server._models.read_buffers import ReadBuffers, ReadShapes, addresses
from hotrows_server._models.run.binding import Binding, bind, check_fits, check_rows_fit, describe
from hotrows_server._models.run.recording import KernelCall, KernelRecorder, resolve
from hotrows_server._models.short_work import ShortDryRun
from hotrows_server._models.slicing import sliced
from hotrows_server._native import Buffer, Reads, check_cancelled
from hotrows_server.dense._array import Array, empty, import_array
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import MapOp, View, as_numpy
from hotrows_server.dense._elementwise import run
from hotrows_server.dense._errors import with_prefix

# This takes the bytes that a program needs on the device and on the host, and returns an arena for
# each.
ArenaAllocator = Callable[[int, int], tuple[Buffer, Buffer]]
_MIN_EARLY_KERNELS = 3  # Fewer kernels than this are not worth a separate launch.


class _Trace(NamedTuple):
    """A `_Trace` holds the arrays through which data enters and leaves one evaluation."""

    rows: ReadBuffers
    arrays: dict[str, Array]  # The caller's arrays are copied into these.
    inputs: dict[str, Any]  # The inputs as the model sees them.
    outputs: list[Array]
    flags: Array  # Each flag says whether to raise the error at its index.
    errors: list[InvalidRequest]
    sums: Array  # See `Evaluation`.


def _trace(
    model: Model, backend: Backend, bindings: Sequence[Binding], shapes: ReadShapes
) -> _Trace:
    rows, arrays = ReadBuffers(backend, shapes), {}
    inputs: dict[str, Any] = {}
    for port, source, _ in bindings:
        if port.name in model.host_inputs:
            if isinstance(source, int | range):
                raise InvalidRequest("an input that decides a shape must be an array")
            inputs[port.name] = to_host(source).astype(port.dtype)
        elif isinstance(source, int | range):
            inputs[port.name] = rows.allocate(source)
        else:
            arrays[port.name] = staged = empty(backend, source.shape, port.dtype)
            # A NumPy input is staged in host memory. Copying it to the device makes it cross the
            # bus once, however often the model reads it.
            inputs[port.name] = staged.copy() if type(source) is np.ndarray else staged
    rows.broadcast_single_rows()
    for port, _, shape in bindings:
        if port.name not in model.host_inputs:
            inputs[port.name] = inputs[port.name].broadcast_to(shape)
    outputs, checks, sums = model.evaluator.with_backend(backend).evaluate(inputs)
    flags = empty(backend, (len(checks),), BOOL)
    for at, check in enumerate(checks):
        flags[at] = check.failed
    copies = [each.copy() for each in outputs]
    return _Trace(rows, arrays, inputs, copies, flags, [check.error for check in checks], sums)


def _choose_bindings(
    model: Model,
    given: Mapping[str, Any],
    shapes: ReadShapes,
    compute: ComputeRunner,
    only_short: bool,
) -> Sequence[Binding]:
    """Return the first candidate bindings that pass a dry run, or raise the first error."""
    errors = []
    for bindings in bind(model.inputs, given, shapes):
        device = compute.dry_run_device(only_short)
        try:
            dry = _trace(model, Backend("dry", device), bindings, shapes)
        except InvalidRequest as error:
            errors.append(with_prefix(f"with {describe(bindings)}: ", error))
            continue
        compute.check_reply(f"with {describe(bindings)}", dry.outputs)
        if isinstance(device, ShortDryRun):
            device.check_short()
        return bindings
    raise errors[0]


class _Stage:
    """A `_Stage` is a sequence of kernels that launch together, as a CUDA graph if possible.

    A stage that starts a slice first waits for the earlier stages, so that the run can stop there.
    """

    def __init__(
        self,
        calls: Sequence[KernelCall],
        starts_slice: bool,
        backend: Backend,
        buffers: Sequence[Buffer],
    ) -> None:
        check_cancelled()
        self._kernels, self._starts_slice = backend.kernels, starts_slice
        # The calls also keep alive the constants whose addresses the CUDA graph holds.
        self._calls = [
            (getattr(backend.kernels, kernel), resolve(arguments, *buffers))
            for kernel, arguments in calls
        ]
        self._graph = backend.kernels.capture(self._call_kernels)
        self.captured = self._graph is not None

    def _call_kernels(self) -> None:
        for kernel, arguments in self._calls:
            if kernel(*arguments) is False:
                raise OutOfMemory(
                    "the GPU has no room for cuDNN to work in; use a smaller batch, or drop a "
                    "table or a model"
                )

    def launch(self) -> None:
        if self._starts_slice:
            self._kernels.synchronize()
            check_cancelled()
        self._call_kernels() if self._graph is None else self._graph.launch()


def _stages(
    recorder: KernelRecorder, first: int, end: int, backend: Backend, buffers: Sequence[Buffer]
) -> list[_Stage]:
    """Return the stages of a range of the recorded calls."""
    cuts = sorted({first, end, *(at for at in recorder.slice_starts if first < at < end)})
    return [
        _Stage(recorder.calls[start:stop], start in recorder.slice_starts, backend, buffers)
        for start, stop in itertools.pairwise(cuts)
    ]


class Program:
    """A `Program` is a model's kernels, at fixed addresses, for one set of input shapes.

    Programs that share the same arenas must not run at the same time. With `to_gpu`, the outputs
    stay on the GPU. With `only_short`, the constructor raises LongRequest if a run is not short.
    """

    def __init__(
        self,
        model: Model,
        given: Mapping[str, Any],
        shapes: ReadShapes,
        to_gpu: bool,
        compute: ComputeRunner,
        get_arenas: ArenaAllocator,
        only_short: bool,
    ) -> None:
        bindings = _choose_bindings(model, given, shapes, compute, only_short)
        self._backend = backend = compute.backend
        self._engine, self._to_gpu = compute.engine, to_gpu
        recorder = KernelRecorder(backend)
        trace = _trace(model, sliced(recorder.backend()), bindings, shapes)
        targets = [recorder.mark_input(view) for view in trace.rows.targets()]
        arrays = {
            name: recorder.mark_input(array._view, on_host=type(given[name]) is np.ndarray)
            for name, array in trace.arrays.items()
        }
        outputs = [recorder.mark_output(each._view, on_host=not to_gpu) for each in trace.outputs]
        flags, self._errors = recorder.mark_output(trace.flags._view, on_host=True), trace.errors
        sums = recorder.mark_output(trace.sums._view, on_host=True)
        # `check_overflow` starts again from the inputs, so their memory must not be reused.
        kept = {
            name: recorder.mark_output(each._view, on_host=False)
            for name, each in trace.inputs.items()
            if isinstance(each, Array) and trace.sums.size
        }
        host_inputs = {name: trace.inputs[name] for name in model.host_inputs}
        del trace  # Free the trace's memory before allocating the arenas.

        self._buffers = buffers = get_arenas(*recorder.plan_memory())
        self._addresses = addresses(resolve(targets, *buffers))
        self._arrays = {name: self._array_at(view) for name, view in arrays.items()}
        self._outputs = {
            port.name: self._array_at(view)
            for port, view in zip(model.outputs, outputs, strict=True)
        }
        self._flags, self._sums = (as_numpy(resolve(view, *buffers)) for view in (flags, sums))
        self._evaluator = model.evaluator
        self._read_bindings = [each for each in bindings if isinstance(each.source, int | range)]
        self._inputs = host_inputs | {name: self._array_at(view) for name, view in kept.items()}
        # The kernels before the first use of any rows form the early stages, which a GPU runs
        # while the rows are read.
        early = min((rows[0].first_call for rows in targets), default=0)
        early = early if early >= _MIN_EARLY_KERNELS and backend.gpu is not None else 0
        self.kernels = len(recorder.calls)
        self._early = _stages(recorder, 0, early, backend, buffers)
        self._late = _stages(recorder, early, self.kernels, backend, buffers)
        self.captured = bool(self._late) and all(stage.captured for stage in self._late)
        self.nbytes = recorder.constant_bytes
        # Reads use other streams, and are about to write to memory that the recorded kernels used.
        backend.kernels.synchronize()

    def _array_at(self, view: View) -> Array | NDArray[Any]:
        at = resolve(view, *self._buffers)
        return as_numpy(at) if view[0].on_host else Array(self._backend, at)

    def run(self, given: Mapping[str, Any], reads: Reads | None) -> tuple[dict[str, Any], int]:
        """Return the outputs, and the version that was read."""
        kernels = self._backend.kernels
        try:
            for name, to in self._arrays.items():
                values = given[name]
                if values.dtype != to.dtype:
                    check_fits(name, values, to.dtype)
                if isinstance(to, Array):
                    run(MapOp.copy, to, import_array(values, self._backend)._view)
                else:
                    to[...] = values
            for stage in self._early:
                stage.launch()
            version = self._engine.version if reads is None else reads.run(self._addresses)
            for stage in self._late:
                stage.launch()
            kernels.synchronize()
            if self._sums.size and not np.isfinite(self._sums).all():
                for binding in self._read_bindings:
                    rows = self._inputs[binding.port.name]
                    assert reads is not None and isinstance(rows, Array)
                    check_rows_fit(binding, rows, reads)
                self._evaluator.check_overflow(self._inputs)
            if self._errors and self._flags.any():
                # Raise a copy, because an error that has been raised keeps its traceback.
                raise self._errors[self._flags.argmax()]._with()
            outputs = {name: each.copy() for name, each in self._outputs.items()}
            if self._to_gpu:
                kernels.synchronize()  # The next run's reads do not wait for this stream.
        except BaseException:
            kernels.synchronize()
            raise
        return outputs, version
