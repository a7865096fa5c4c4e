"""The handlers of Compute and RunModel."""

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
from hotrows_server._models import Slow
from hotrows_server._native import Place
from hotrows_server._service.compute import Message, ReserveReply, answer_compute, answer_run_model
from hotrows_server._store import Store

_MAX_INLINE_BYTES = 1 << 20  # A larger request never runs on the event loop.
# This function takes a request and its deadline, and returns the reply.
_Answer = Callable[[Message, float, ReserveReply], bytes]


def _keep_slot_until_sent(call: Call, reply: bytes, slot: Place) -> bytes:
    """As any request does, it keeps its place until its reply has left."""
    call.pending_reply = slot, False, lambda *_: slot.leave()
    return reply


class ComputeHandlers:
    """Ops and models run on a thread of their own, but for a quick run on an idle server."""

    def __init__(self, store: Store, server: GrpcServer, metrics: Metrics) -> None:
        self._engine, self._computer = store.engine, store.computer
        self._server, self._is_shard = server, store.is_shard
        self._compute = functools.partial(answer_compute, store, metrics.observe_compute)
        self._run_model = functools.partial(answer_run_model, store, metrics.models.observe)
        self._thread = ThreadPoolExecutor(1, "hotrows-compute")
        self._client_locks = PerClientLock()
        self._waiting = 0
        self._running = False  # Also for an op whose caller has gone.
        self._run_if_quick = functools.partial(self._run_model, if_quick=True)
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
            return await self._run_on_thread(
                self._compute, message, time.monotonic() + call.time_remaining(), call
            )

    async def _run_call(self, call: Call) -> bytes:
        return await self.run_model(await call.request(), call.time_remaining(), call)

    async def run_model(self, message: Message, timeout: float, call: Call) -> bytes:
        deadline = time.monotonic() + timeout
        with self._server.track(rpcs.RUN_MODEL):
            if self._is_shard:
                raise InvalidRequest(WHY_NO_MODELS)
            idle = not (self._waiting or self._running or self._engine.queued)
            if idle and len(message) <= _MAX_INLINE_BYTES:
                # A quick run is over sooner than the thread could be woken, and could wake us.
                with contextlib.suppress(Slow):
                    client = call.connection.number
                    slot = self._engine.admit(client, len(message))
                    answered = self._answer(self._run_if_quick, message, deadline, client, slot)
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
            slot.leave()
        return _keep_slot_until_sent(call, reply, reply_slot)

    def _answer(
        self, answer: _Answer, message: Message, deadline: float, client: int, slot: Place
    ) -> tuple[bytes, Place]:
        def reserve_reply(reply_bytes: int) -> None:
            nonlocal slot
            slot.leave()  # For one that has room for the reply, whose size is known only now.
            slot = self._engine.admit(client, max(len(message), reply_bytes))

        self._running = True
        try:
            reply = answer(message, deadline, reserve_reply)
            self._computer.report_libraries()
            return reply, slot
        except BaseException:
            slot.leave()  # Or the traceback would keep it.
            raise
        finally:
            self._running = False
