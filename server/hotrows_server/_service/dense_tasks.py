"""This module runs the serialised requests of Compute and RunModel, from gRPC and from lanes."""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.arrays import dense_values, to_host
from hotrows._common.dtypes import CODES, DENSE, DTYPES
from hotrows._common.formatting import brief
from hotrows._common.shard_rules import WHY_NO_MODELS
from hotrows._wire.error_codec import error_to_proto
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._models.short_work import LongRequest
from hotrows_server._native import DenseTask, Reads, Scheduler
from hotrows_server._service.admin import parse
from hotrows_server._service.compute import attempt
from hotrows_server._service.retry import retry_if_stale
from hotrows_server._service.unexpected import as_error
from hotrows_server._store import Store
from hotrows_server.dense._layout import MAX_VALUES

_DTYPES = DTYPES | {pb.DTYPE_UINT32: np.dtype(np.uint32)}
# Merely validating a larger message than this could keep short requests waiting.
_MAX_SHORT_MESSAGE_BYTES = 16 << 20

# This callback records how many seconds the named op or model took.
Observe = Callable[[str, float], None]


class DenseWorker:
    """A `DenseWorker` has the two threads that take tasks from the Scheduler's dense queue.

    The first thread takes every task, runs it if it is short, and otherwise requeues it for the
    second. They share one backend, on which a long task queues only one slice at a time.
    """

    def __init__(
        self, store: Store, scheduler: Scheduler, observe_op: Observe, observe_model: Observe
    ) -> None:
        self._store, self._scheduler = store, scheduler
        self._observe_op, self._observe_model = observe_op, observe_model
        self._observe_lock = threading.Lock()  # The histograms are not thread-safe.
        self._threads = [
            threading.Thread(target=self._serve, args=(True,), name="hotrows-compute"),
            threading.Thread(target=self._serve, args=(False,), name="hotrows-compute-long"),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Cancel the tasks that are running or queued, and wait for the threads to end."""
        self._scheduler.close_dense_queue()
        for thread in self._threads:
            thread.join()

    def _serve(self, only_short: bool) -> None:
        while (task := self._scheduler.take_dense_task(not only_short)) is not None:
            try:
                self._answer(task, only_short)
            except LongRequest:
                task.requeue_as_long()
            except Exception as raised:
                error = error_to_proto(as_error(raised))
                task.fail(error.name, error.SerializeToString())
            else:  # This comes after the reply, so that the caller does not wait for it.
                self._store.compute_runner.report_libraries()

    def _answer(self, task: DenseTask, only_short: bool) -> None:
        if self._store.is_shard:
            raise InvalidRequest(WHY_NO_MODELS)
        engine, message = self._store.engine, task.message()
        if only_short and message.size > _MAX_SHORT_MESSAGE_BYTES:
            raise LongRequest
        message.flags.writeable = False
        validate: Any = engine.validate_run if task.runs_model else engine.validate_compute
        run: Any = self._run_model if task.runs_model else self._run_op
        retry_if_stale(
            attempt,
            functools.partial(run, task, only_short),
            lambda: validate(message, task.seconds_left),
        )
        task.finish()

    def _run_op(
        self,
        task: DenseTask,
        only_short: bool,
        operator: bytes,
        given: list[Any],
        reads: Reads | None,
    ) -> None:
        runner, deadline = self._store.compute_runner, time.monotonic() + task.seconds_left
        inputs = [_decode_input(at, each) for at, each in enumerate(given)]
        work = runner.check(parse(pb.Operator, operator), inputs, reads, deadline, only_short)
        task.reserve_reply(work.reply_bytes)
        began = time.perf_counter()
        version, outputs = runner.run(work)
        for output, values in _lay_out_reply(task, version, outputs):
            output._download(values)
        with self._observe_lock:
            self._observe_op(work.op.name, time.perf_counter() - began)

    def _run_model(
        self,
        task: DenseTask,
        only_short: bool,
        model: bytes,
        names: list[bytes],
        given: list[Any],
        reads: Reads | None,
    ) -> None:
        try:
            name, keys = model.decode(errors="replace"), [each.decode() for each in names]
        except UnicodeDecodeError:
            raise InvalidRequest("malformed message: an input's name is not UTF-8") from None
        inputs = {key: _decode_input(key, each) for key, each in zip(keys, given, strict=True)}
        if len(inputs) < len(keys):
            raise InvalidRequest("malformed message: it names an input twice")
        began, deadline = time.perf_counter(), time.monotonic() + task.seconds_left
        outputs, version = self._store.runner.run(
            name, inputs, reads, deadline, only_short=only_short
        )
        with self._observe_lock:
            self._observe_model(name, time.perf_counter() - began)
        task.reserve_reply(sum(each.nbytes for each in outputs.values()))
        names_fields = _names_fields(*outputs)
        for output, values in _lay_out_reply(task, version, outputs.values(), names_fields):
            values[:] = output.reshape(-1).view(np.uint8)


def _lay_out_reply(
    task: DenseTask, version: int, outputs: Collection[Any], more: bytes = b""
) -> Iterable[tuple[Any, NDArray[np.uint8]]]:
    """Pair each output with the bytes of the reply that must receive its values."""
    described = [(CODES[each.dtype], each.shape, each.nbytes) for each in outputs]
    return zip(outputs, task.lay_out_reply(version, described, more), strict=True)


@functools.lru_cache(maxsize=256)
def _names_fields(*names: str) -> bytes:
    """Return the fields that turn a ComputeReply into a RunModelReply, if they are appended."""
    return pb.RunModelReply(names=names).SerializeToString()


def _decode_input(label: object, given: Any) -> Any:
    """Turn a (dtype, shape, bytes) input into a view of its bytes, and leave other inputs alone."""
    if not isinstance(given, tuple):
        return given
    code, shape, data = given  # The engine has already compared the bytes with the shape.
    if data and code in DENSE:  # Such values need no conversion.
        return np.ndarray(shape, DENSE[code], data)
    what = f"the values of input {brief(label)}"
    # An array with a zero extent has no bytes, but NumPy still limits its other extents.
    if math.prod(filter(None, shape)) > MAX_VALUES:
        raise InvalidRequest(f"{what} are of a shape over the limit of 2^56 values")
    return dense_values(what, np.frombuffer(data, _DTYPES[code]).reshape(shape), to_host)
