"""The handlers of Compute and RunModel."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import CODES, DTYPES
from hotrows._common.shard_rules import WHY_NO_MODELS
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc.call_guard import Handler, parse
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.connections import PerClientLock
from hotrows_server._grpc.drain import Drain
from hotrows_server._grpc.handlers.rows import time_remaining
from hotrows_server._grpc.handlers.timed import timed
from hotrows_server._metrics import Metrics
from hotrows_server._models import Slow
from hotrows_server._models.compute import array_of
from hotrows_server._native import Place, Stale, compute_reply
from hotrows_server._store import Store

_DTYPES = DTYPES | {pb.DTYPE_UINT32: np.dtype(np.uint32)}
_MAX_INLINE_BYTES = 1 << 20
_Message = bytes | memoryview
# Takes a request, its deadline, and what to tell the size of its reply. Returns that reply.
_Attempt = Callable[[_Message, float, Callable[[int], None]], bytes]


def _input(label: object, given: Any) -> Any:
    return array_of(label, _DTYPES[given[0]], *given[1:]) if isinstance(given, tuple) else given


def _reply(version: int, arrays: Iterable[NDArray[Any]]) -> bytes:
    described = [(CODES[a.dtype], a.shape, a.ctypes.data, a.nbytes) for a in arrays]
    return compute_reply(version, described)


def _keep_slot_until_sent(call: Call, reply: bytes, slot: Place) -> bytes:
    """As any request does, it keeps its place until its reply has left."""
    call.pending_reply = slot, False, lambda *_: slot.leave()
    return reply


class ComputeHandlers:
    """Ops and models run on a thread of their own, but for a quick run on an idle server."""

    def __init__(self, store: Store, drain: Drain, metrics: Metrics) -> None:
        self._engine, self._computer = store.engine, store.computer
        self._runner, self._is_shard = store.runner, store.is_shard
        self._drain = drain
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "hotrows-compute")
        self._client_locks = PerClientLock()
        self._waiting = 0
        self._running = False  # Also for an op whose caller has gone.
        self._run_model_if_quick = functools.partial(self._run_model, if_quick=True)
        metrics.gauge(
            "hotrows_compute_requests",
            "Dense ops and model runs waiting or running.",
            lambda: self._waiting,
        )

    def handlers(self) -> dict[str, Handler]:
        return {"Compute": self._compute_call, "RunModel": self._run_call}

    async def _compute_call(self, call: Call) -> bytes:
        message = await call.request()
        with timed("compute", self._drain, self._metrics):
            if self._is_shard:
                raise InvalidRequest(WHY_NO_MODELS)
            return await self._run_on_thread(
                self._compute, message, time.monotonic() + time_remaining(call), call
            )

    async def _run_call(self, call: Call) -> bytes:
        return await self.run_model(await call.request(), time_remaining(call), call)

    async def run_model(self, message: _Message, timeout: float, call: Call) -> bytes:
        deadline = time.monotonic() + timeout
        with timed("run_model", self._drain, self._metrics):
            if self._is_shard:
                raise InvalidRequest(WHY_NO_MODELS)
            idle = not (self._waiting or self._running or self._engine.queued)
            if idle and len(message) <= _MAX_INLINE_BYTES:
                # A quick run is over sooner than the thread could be woken, and could wake us.
                with contextlib.suppress(Slow):
                    client, quickly = call.connection.number, self._run_model_if_quick
                    slot = self._engine.admit(client, len(message))
                    return _keep_slot_until_sent(
                        call, *self._answer(quickly, message, deadline, client, slot)
                    )
            return await self._run_on_thread(self._run_model, message, deadline, call)

    async def _run_on_thread(
        self, attempt: _Attempt, message: _Message, deadline: float, call: Call
    ) -> bytes:
        client, loop = call.connection.number, asyncio.get_running_loop()
        slot = self._engine.admit(client, len(message))
        self._waiting += 1
        try:
            async with self._client_locks.for_call(call):
                reply, reply_slot = await loop.run_in_executor(
                    self._thread, self._answer, attempt, message, deadline, client, slot
                )
        finally:
            self._waiting -= 1
            slot.leave()
        return _keep_slot_until_sent(call, reply, reply_slot)

    def _answer(
        self, attempt: _Attempt, message: _Message, deadline: float, client: int, slot: Place
    ) -> tuple[bytes, Place]:
        def reserve_reply(reply_bytes: int) -> None:
            nonlocal slot
            slot.leave()  # For one that has room for the reply, whose size is known only now.
            slot = self._engine.admit(client, max(len(message), reply_bytes))

        self._running = True
        try:
            while True:
                with contextlib.suppress(Stale):
                    reply = attempt(message, deadline, reserve_reply)
                    self._computer.report_libraries()
                    return reply, slot
        except BaseException:
            slot.leave()  # Or the traceback would keep it.
            raise
        finally:
            self._running = False

    def _compute(
        self, message: _Message, deadline: float, reserve_reply: Callable[[int], None]
    ) -> bytes:
        operator, given, reads = self._engine.check_compute(message, deadline - time.monotonic())
        inputs = [_input(at, each) for at, each in enumerate(given)]
        work = self._computer.check(parse(pb.Operator, operator), inputs, reads, deadline)
        reserve_reply(work.reply_bytes)
        began = time.perf_counter()
        version, outputs = self._computer.run(work)
        arrays = [each.numpy() for each in outputs]
        self._metrics.observe_compute(work.op.name, time.perf_counter() - began)
        return _reply(version, arrays)

    def _run_model(
        self,
        message: _Message,
        deadline: float,
        reserve_reply: Callable[[int], None],
        if_quick: bool = False,
    ) -> bytes:
        model, names, given, reads = self._engine.check_run(message, deadline - time.monotonic())
        try:
            name, keys = model.decode(errors="replace"), [each.decode() for each in names]
            inputs = {key: _input(key, each) for key, each in zip(keys, given, strict=True)}
            if len(inputs) < len(keys):
                raise InvalidRequest("malformed message: it names an input twice")
            began = time.perf_counter()
            outputs, version = self._runner.run(name, inputs, reads, deadline, if_quick=if_quick)
        except UnicodeDecodeError:
            raise InvalidRequest("malformed message: an input's name is not UTF-8") from None
        finally:
            if reads is not None:  # Or an error's traceback would keep their place in the queue.
                reads.close()
        self._metrics.models.observe(name, time.perf_counter() - began)
        reserve_reply(sum(each.nbytes for each in outputs.values()))
        # Messages merge by being joined, and this one begins as a ComputeReply does.
        return (
            _reply(version, outputs.values()) + pb.RunModelReply(names=outputs).SerializeToString()
        )
