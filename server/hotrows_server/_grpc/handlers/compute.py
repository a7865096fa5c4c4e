"""This module has the handlers of Compute and RunModel."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hotrows import InvalidRequest
from hotrows._common.shard_rules import WHY_NO_MODELS
from hotrows._wire import rpcs
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.connections import PerClientLock
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._metrics import Metrics
from hotrows_server._models import WouldBlock
from hotrows_server._native import QueueSlot
from hotrows_server._service.compute import Message, ReserveReply, answer_compute, answer_run_model
from hotrows_server._store import Store

_MAX_INLINE_BYTES = 1 << 20  # A larger request never runs on the event loop.
# This function takes a request and its deadline, and returns the reply.
_Answer = Callable[[Message, float, ReserveReply], bytes]


def _keep_slot_until_sent(call: Call, reply: bytes, slot: QueueSlot) -> bytes:
    """Make the call hold the queue slot until its reply has been sent, as every request does."""
    call.pending_reply = slot, False, lambda *_: slot.release()
    return reply


class ComputeHandlers:
    """A `ComputeHandlers` schedules dense ops and model runs on one dedicated thread.

    A quick model run on an idle server runs on the event loop instead.
    """

    def __init__(self, store: Store, server: GrpcServer, metrics: Metrics) -> None:
        self._engine, self._compute_runner = store.engine, store.compute_runner
        self._server, self._is_shard = server, store.is_shard
        self._compute = functools.partial(answer_compute, store, metrics.models.observe_op)
        self._run_model = functools.partial(answer_run_model, store, metrics.models.observe_model)
        self._run_nonblocking = functools.partial(self._run_model, nonblocking=True)
        self._thread = ThreadPoolExecutor(1, "hotrows-compute")
        self._client_locks = PerClientLock()
        self._waiting = 0
        self._running = False  # This stays true while an op runs whose caller has gone.
        metrics.gauge(
            "hotrows_compute_requests",
            "Dense ops and model runs waiting or running.",
            lambda: self._waiting,
        )

    def handlers(self) -> dict[str, Handler]:
        return {"Compute": self._compute_call, "RunModel": self._run_call}

    async def _compute_call(self, call: Call) -> bytes:
        message = await call.request()
        with self._server.track(rpcs.COMPUTE):
            if self._is_shard:
                raise InvalidRequest(WHY_NO_MODELS)
            deadline = time.monotonic() + call.time_remaining()
            return await self._run_on_thread(self._compute, message, deadline, call)

    async def _run_call(self, call: Call) -> bytes:
        return await self.run_model(await call.request(), call.time_remaining(), call)

    async def run_model(self, message: Message, timeout: float, call: Call) -> bytes:
        """Answer a RunModelRequest that came as a call of its own or on a stream."""
        deadline = time.monotonic() + timeout
        with self._server.track(rpcs.RUN_MODEL):
            if self._is_shard:
                raise InvalidRequest(WHY_NO_MODELS)
            idle = not (self._waiting or self._running or self._engine.queued)
            if idle and len(message) <= _MAX_INLINE_BYTES:
                # A quick run takes less time than waking the thread and then being woken by it.
                with contextlib.suppress(WouldBlock):
                    client = call.connection.number
                    slot = self._engine.admit(client, len(message))
                    answered = self._answer(self._run_nonblocking, message, deadline, client, slot)
                    return _keep_slot_until_sent(call, *answered)
            return await self._run_on_thread(self._run_model, message, deadline, call)

    async def _run_on_thread(
        self, answer: _Answer, message: Message, deadline: float, call: Call
    ) -> bytes:
        client, loop = call.connection.number, asyncio.get_running_loop()
        slot = self._engine.admit(client, len(message))
        self._waiting += 1
        try:
            async with self._client_locks.for_call(call):
                reply, reply_slot = await loop.run_in_executor(
                    self._thread, self._answer, answer, message, deadline, client, slot
                )
        finally:
            self._waiting -= 1
            slot.release()
        return _keep_slot_until_sent(call, reply, reply_slot)

    def _answer(
        self, answer: _Answer, message: Message, deadline: float, client: int, slot: QueueSlot
    ) -> tuple[bytes, QueueSlot]:
        """Run a request. Return its reply, and the queue slot that has replaced `slot`."""

        def reserve_reply(reply_bytes: int) -> None:
            nonlocal slot
            # The slot is exchanged for one that covers the reply, now that its size is known.
            slot.release()
            slot = self._engine.admit(client, max(len(message), reply_bytes))

        self._running = True
        try:
            reply = answer(message, deadline, reserve_reply)
            self._compute_runner.report_libraries()
            return reply, slot
        except BaseException:
            slot.release()  # Otherwise the traceback would keep the slot.
            raise
        finally:
            self._running = False
