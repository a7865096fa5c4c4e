"""This module implements `Channel` with gRPC's blocking API. Its coroutines never suspend."""

import os
import queue
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.grpc.channel import Channel, IdleStreams, OnReply, Stream
from hotrows._transport.grpc.watchdog import Watchdog
from hotrows._transport.lanes.pool import LanePool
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

    def __init__(self, method: Callable[..., Any], metadata: Metadata, watchdog: Watchdog) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._watchdog = watchdog
        with forks.lock:
            self._call = _start(method, iter(self._requests.get, None), metadata=metadata)
            forks.streams.add(self)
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
    pid: int, channel: grpc.Channel, idle: IdleStreams, lanes: LanePool, watchdog: Watchdog
) -> None:
    if pid != os.getpid():
        # In a forked child, the connection belongs to the parent and the threads do not exist.
        return
    idle.close()
    lanes.close()
    watchdog.stop()
    channel.close()


class BlockingChannel(Channel):
    """A `BlockingChannel` is the channel of a blocking client. Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(LanePool(endpoint), endpoint.metadata)
        self._channel: grpc.Channel = endpoint.open_channel(grpc)
        self._watchdog = Watchdog()
        with forks.lock:
            forks.blocking_channels.add(self)
        # A client may be dropped without being closed, as unpickled clients are. Its threads must
        # still end.
        self._release = weakref.finalize(
            self, _release, os.getpid(), self._channel, self.idle, self.lanes, self._watchdog
        )

    def open_stream(self, rpc: Rpc = STREAM) -> Stream:
        call = _start(self._channel.stream_stream, rpc.path)
        return _Stream(call, self._metadata(rpc), self._watchdog)

    async def unary(self, rpc: Rpc, request: bytes, deadline: float) -> bytes:
        call = _start(self._channel.unary_unary, rpc.path)
        reply: bytes = _start(call, request, **self._call_options(rpc, deadline))
        return reply

    async def receive(self, rpc: Rpc, request: bytes, on_reply: OnReply, deadline: float) -> None:
        call = _start(self._channel.unary_stream, rpc.path)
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
