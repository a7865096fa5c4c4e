"""This module implements `Channel` with gRPC's blocking API. Its coroutines never suspend."""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.grpc.channel import Channel, Http2Connection, IdleStreams, OnReply, Stream
from hotrows._transport.grpc.watchdog import Watchdog
from hotrows._transport.lanes.pool import LanePool
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.waiting import Waiter
from hotrows._wire.grpc_calls import CallFailed, Metadata
from hotrows._wire.rpcs import STREAM, Rpc


def _failure(call: Any) -> CallFailed:
    status = call.code().name
    # A call that the SDK cancelled has gRPC's own status and details, but may still receive the
    # server's trailers. Ignore them, or the details would be taken for the server's error.
    return CallFailed(
        status, call.details(), None if call.cancelled() else call.trailing_metadata()
    )


def _start(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except grpc.RpcError as error:
        raise _failure(error) from None
    except ValueError as error:  # Another thread closed the channel.
        raise CallFailed("CANCELLED", str(error)) from None


class _Stream(Stream):
    """A `_Stream` is a streaming call of gRPC's blocking API."""

    def __init__(
        self, connection: Http2Connection, rpc: Rpc, metadata: Metadata, watchdog: Watchdog
    ) -> None:
        method = _start(connection.grpc.stream_stream, rpc.path)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._watchdog = watchdog
        with forks.lock:
            self._call = _start(method, iter(self._requests.get, None), metadata=metadata)
            forks.streams.add(self)
        super().__init__(connection)
        self._call.add_done_callback(self._ended)

    def _ended(self, call: object) -> None:
        super()._ended(call)
        forks.streams.discard(self)

    def _until(self, deadline: float, wait: Callable[[], Any]) -> Any:
        cancel = self.cancel
        self._watchdog.watch(cancel, deadline)
        try:
            return wait()
        except (grpc.RpcError, StopIteration):
            raise _failure(self._call) from None
        finally:
            self._watchdog.forget(cancel)

    async def headers(self, deadline: float) -> Metadata:
        headers: Metadata = self._until(deadline, self._call.initial_metadata)
        return headers

    async def send(self, request: bytes, deadline: float) -> None:
        self._requests.put(request)

    async def receive(self, deadline: float) -> bytes:
        reply: bytes = self._until(deadline, self._call.__next__)
        return reply

    async def failure(self, deadline: float) -> CallFailed:
        self._until(deadline, self._call.code)
        return _failure(self._call)

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)  # This ends gRPC's thread that waits for requests.


def _release(
    pid: int,
    connections: set[Http2Connection],
    idle: IdleStreams,
    lanes: LanePool,
    watchdog: Watchdog,
) -> None:
    if pid != os.getpid():
        # In a forked child, the connection belongs to the parent and the threads do not exist.
        return
    idle.close()
    lanes.close()
    watchdog.stop()
    for connection in connections.copy():
        connection.grpc.close()


def _run_to_end(work: Coroutine[Any, Any, None]) -> None:
    with contextlib.suppress(StopIteration):
        work.send(None)


class BlockingChannel(Channel):
    """A `BlockingChannel` is the channel of a blocking client. Threads may share it."""

    waiter = Waiter(blocking=True)

    def __init__(self, endpoint: Endpoint, policy: ConnectionPolicy) -> None:
        super().__init__(endpoint, LanePool(endpoint), policy)
        self._watchdog = Watchdog()
        with forks.lock:
            forks.blocking_channels.add(self)
        # A client may be dropped without being closed, as unpickled clients are. Its threads must
        # still end.
        self._release = weakref.finalize(
            self, _release, os.getpid(), self._connections, self.idle, self.lanes, self._watchdog
        )

    def connect(self) -> Http2Connection:
        with forks.lock:
            connection = Http2Connection(self._endpoint.open_channel(grpc))
        self._connections.add(connection)
        return connection

    async def disconnect(self, connection: Http2Connection) -> None:
        self._connections.discard(connection)
        with forks.lock:
            connection.grpc.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> bool:
        try:
            threading.Thread(None, _run_to_end, "hotrows-probe", (work,), daemon=True).start()
        except RuntimeError:  # Python cannot start a thread.
            work.close()
            return False
        return True

    def set_alarm(self, when: float, callback: Callable[[], None]) -> None:
        self._watchdog.watch(callback, when)

    def open_stream(self, rpc: Rpc = STREAM, on: Http2Connection | None = None) -> Stream:
        return _Stream(on or self.connection, rpc, self._metadata(rpc), self._watchdog)

    async def unary(self, rpc: Rpc, request: bytes, deadline: float) -> bytes:
        with self.connection.call() as channel:
            call = _start(channel.unary_unary, rpc.path)
            reply: bytes = _start(call, request, **self._call_options(rpc, deadline))
        return reply

    async def receive(self, rpc: Rpc, request: bytes, on_reply: OnReply, deadline: float) -> None:
        with self.connection.call() as channel:
            call = _start(channel.unary_stream, rpc.path)
            replies = _start(call, request, **self._call_options(rpc, deadline))
            try:
                for reply in replies:
                    await on_reply(reply)
            except grpc.RpcError as error:
                raise _failure(error) from None
            finally:
                replies.cancel()

    async def close(self) -> None:
        self._release()
