"""This module serves many concurrent requests on one stream."""

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable

import grpc

from hotrows import Unavailable
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import Drain

_MAX_IN_FLIGHT = 256  # The stream is not read while this many requests are in flight.
# Smaller replies may overtake a waiting reply for about ten times as long as it takes to send.
_SECONDS_PER_BYTE = 1e-8


class StreamPipeline:
    """A `StreamPipeline` runs each request of a stream in its own task.

    Replies are sent one at a time, as they become ready rather than in the requests' order.
    """

    def __init__(
        self, call: Call, drain: Drain, answer: Callable[[bytes, Call], Awaitable[bytes]]
    ) -> None:
        self._call = call
        self._drain = drain
        self._answer = answer
        self._tasks: set[asyncio.Task[None]] = set()
        self._unsent_requests: set[Call] = set()
        call.unsent_requests = self._unsent_requests
        self._has_room = asyncio.Event()
        self._send_queue: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._sending = False

    def start(self, message: bytes) -> None:
        self._call.has_pending_work = True
        self._tasks.add(task := asyncio.create_task(self._serve(message)))
        task.add_done_callback(self._finished)

    async def wait_for_room(self) -> None:
        while len(self._tasks) >= _MAX_IN_FLIGHT:
            self._has_room.clear()
            await self._has_room.wait()

    async def finish(self) -> None:
        if self._tasks:
            await asyncio.gather(*self._tasks)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._call.has_pending_work = bool(self._tasks)
        self._has_room.set()

    async def _serve(self, message: bytes) -> None:
        call = self._call
        request = Call(call.context, call.connection, call.write_denial)
        # These errors mean that the call is ending, because the server is stopping or the caller
        # left.
        with contextlib.suppress(Unavailable, grpc.aio.InternalError), self._drain:
            reply = await self._answer(message, request)
            del message
            request.sending(len(reply))
            self._unsent_requests.add(request)
            try:
                await self._send(reply)
            finally:
                self._unsent_requests.remove(request)
                request.sent()

    async def _send(self, reply: bytes) -> None:
        if self._sending:
            may_send = asyncio.get_running_loop().create_future()
            due = time.monotonic() + len(reply) * _SECONDS_PER_BYTE
            heapq.heappush(self._send_queue, (due, next(self._numbers), may_send))
            # Tasks are only cancelled all together, so no other task is left waiting.
            await may_send
        self._sending = True
        try:
            await self._call.send(reply)
        finally:
            self._sending = bool(self._send_queue)
            if self._send_queue and not (may_send := heapq.heappop(self._send_queue)[2]).done():
                may_send.set_result(None)
