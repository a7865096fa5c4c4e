"""This module implements `Channel` with grpc.aio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc

from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.grpc.channel import Channel, Http2Connection, IdleStreams, OnReply, Stream
from hotrows._transport.lanes.pool import AsyncioLanePool, LanePool
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.waiting import Waiter
from hotrows._wire.deadline_timer import DeadlineTimer
from hotrows._wire.grpc_calls import CallFailed, Metadata, time_left
from hotrows._wire.rpcs import STREAM, Rpc

_T = TypeVar("_T")

# At most this many streams are opened at the same time. Opening a stream costs both ends more than
# a lookup does, and a task that waits usually finds that a stream has become idle.
_MAX_OPENING_STREAMS = 16
_STATUS_SECONDS = 0.05  # After a failed send, the server's status is awaited for this long.


async def _failure(call: Any) -> CallFailed:
    return CallFailed(
        (await call.code()).name, await call.details(), await call.trailing_metadata()
    )


async def _until(deadline: float, call: Any, work: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(time_left(deadline)):
            return await work
    except TimeoutError:
        raise CallFailed("DEADLINE_EXCEEDED") from None
    except (grpc.RpcError, asyncio.InvalidStateError):
        raise await _failure(call) from None
    except asyncio.CancelledError:
        # grpc.aio also raises this in a task that nobody cancelled, when its channel is closed.
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise
        raise CallFailed("CANCELLED") from None


class _Stream(Stream):
    """A `_Stream` is a streaming call of grpc.aio."""

    def __init__(self, connection: Http2Connection, rpc: Rpc, metadata: Metadata) -> None:
        self._call = call = connection.grpc.stream_stream(rpc.path)(metadata=metadata)
        super().__init__(connection)
        self._own_status: asyncio.Future[CallFailed] = asyncio.get_running_loop().create_future()
        call.add_done_callback(self._ended)

    def _ended(self, call: object) -> None:
        super()._ended(call)
        try:
            _failure(call).send(None)  # The call has ended, so this does not suspend.
        except StopIteration as finished:
            if finished.value.status != "INTERNAL" and not self._own_status.done():
                self._own_status.set_result(finished.value)

    async def headers(self, deadline: float) -> Metadata:
        headers: Metadata = await _until(deadline, self._call, self._call.initial_metadata())
        return headers

    async def exchange(self, request: bytes, deadline: float) -> bytes:
        return await _until(deadline, self._call, self._exchange(request))

    async def _exchange(self, request: bytes) -> bytes:
        await self._send(request)
        return await self._receive()

    async def send(self, request: bytes, deadline: float) -> None:
        if not self._call.done():
            await _until(deadline, self._call, self._send(request))

    async def receive(self, deadline: float) -> bytes:
        return await _until(deadline, self._call, self._receive())

    async def _send(self, request: bytes) -> None:
        try:
            await self._call.write(request)
        except grpc.RpcError:
            # grpc.aio has just replaced the call's status with INTERNAL. The server's own status
            # may show that the request did not run, and has arrived already or is about to.
            await asyncio.wait([self._own_status], timeout=_STATUS_SECONDS)
            if self._own_status.done():
                raise self._own_status.result() from None
            raise

    async def _receive(self) -> bytes:
        reply = await self._call.read()
        if not isinstance(reply, bytes):
            raise await _failure(self._call)
        return reply

    async def failure(self, deadline: float) -> CallFailed:
        return await _until(deadline, self._call, _failure(self._call))

    def cancel(self) -> None:
        self._call.cancel()


async def _close_with_loop(
    connections: set[Http2Connection],
    idle: IdleStreams,
    lanes: LanePool,
    tasks: set[asyncio.Task[None]],
) -> AsyncGenerator[None, None]:
    """Close a channel when its event loop stops, or when the channel is dropped.

    asyncio closes an asynchronous generator in both cases, and has no other hook for them. If a
    stream outlived its loop, gRPC would log a traceback.
    """
    try:
        yield
    finally:
        lanes.close()
        idle.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while connections:
            await connections.pop().grpc.close()
        await asyncio.sleep(forks.SETTLE)


class AsyncioChannel(Channel):
    """An `AsyncioChannel` is the channel of an asyncio client on one event loop."""

    waiter = Waiter(blocking=False)

    def __init__(self, endpoint: Endpoint, policy: ConnectionPolicy) -> None:
        super().__init__(endpoint, AsyncioLanePool(endpoint), policy)
        forks.asyncio_channels.add(self)
        self._loop = asyncio.get_running_loop()
        self._openings = asyncio.Semaphore(_MAX_OPENING_STREAMS)
        self._alarms: dict[Callable[[], None], DeadlineTimer] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closer = _close_with_loop(self._connections, self.idle, self.lanes, self._tasks)
        with contextlib.suppress(StopIteration):
            self._closer.asend(None).send(None)  # Run the generator up to its yield.

    def cancel_idle(self) -> None:
        if self._loop.is_running() and asyncio._get_running_loop() is not self._loop:
            self._loop.call_soon_threadsafe(super().cancel_idle)
        elif not self._loop.is_closed():
            super().cancel_idle()

    @contextlib.asynccontextmanager
    async def opening_permit(self, deadline: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(time_left(deadline)):
                await self._openings.acquire()
        except TimeoutError:
            raise CallFailed("DEADLINE_EXCEEDED") from None
        try:
            yield
        finally:
            self._openings.release()

    def connect(self) -> Http2Connection:
        self._connections.add(connection := Http2Connection(self._endpoint.open_channel(grpc.aio)))
        return connection

    async def disconnect(self, connection: Http2Connection) -> None:
        await connection.grpc.close()
        self._connections.discard(connection)

    def spawn(self, work: Coroutine[Any, Any, None]) -> bool:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return True

    def set_alarm(self, when: float, callback: Callable[[], None]) -> None:
        self._alarms.setdefault(callback, DeadlineTimer(self._loop)).set(when, callback)

    def open_stream(self, rpc: Rpc = STREAM, on: Http2Connection | None = None) -> Stream:
        return _Stream(on or self.connection, rpc, self._metadata(rpc))

    async def unary(self, rpc: Rpc, request: bytes, deadline: float) -> bytes:
        with self.connection.call() as channel:
            call = channel.unary_unary(rpc.path)(request, **self._call_options(rpc, deadline))
            reply: bytes = await _until(deadline, call, call)
        return reply

    async def receive(self, rpc: Rpc, request: bytes, on_reply: OnReply, deadline: float) -> None:
        with self.connection.call() as channel:
            call = channel.unary_stream(rpc.path)(request, **self._call_options(rpc, deadline))
            try:
                while isinstance(reply := await _until(deadline, call, call.read()), bytes):
                    await on_reply(reply)
            finally:
                call.cancel()

    async def close(self) -> None:
        await self._closer.aclose()
