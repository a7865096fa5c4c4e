"""This module defines the channel and stream interfaces that hide gRPC's two APIs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

from hotrows._transport.backoff import Backoff
from hotrows._transport.grpc.known_servers import KnownServers
from hotrows._transport.lanes.caller import LaneCaller
from hotrows._transport.lanes.pool import LanePool
from hotrows._wire import rpcs
from hotrows._wire.grpc_calls import CallFailed, Metadata, time_left
from hotrows._wire.protocol import FRAMING_BYTES, INSTANCE_HEADER
from hotrows._wire.rpcs import Rpc

_MAX_IDLE_STREAMS = 1024


OnReply = Callable[[bytes], Awaitable[None]]


class Stream(ABC):
    """A `Stream` is a streaming gRPC call, which usually carries one request at a time.

    Each caller has a stream to itself. A large reply thus delays no other caller, a late reply
    cannot reach the wrong caller, and no thread is needed to match replies to requests.
    """

    max_message_bytes = 0
    epoch = 0
    instance = ""
    version = 0  # The version of the last write that this stream acknowledged.
    knows_features = False  # Whether the server knows `Features` and a lookup's `padding_id`.
    usable = True
    ended = False
    verifies: LanePool | None = None  # The lanes to stop trusting when this stream ends.

    @property
    def max_request_bytes(self) -> int:
        """The size of the largest request, which leaves room for a StreamRequest around it."""
        return self.max_message_bytes + FRAMING_BYTES - 64

    def _ended(self, _: object) -> None:
        self.usable, self.ended = False, True
        if self.verifies is not None:
            self.verifies.verified = False

    @abstractmethod
    async def headers(self, deadline: float) -> Metadata: ...

    async def exchange(self, request: bytes, deadline: float) -> bytes:
        await self.send(request, deadline)
        return await self.receive(deadline)

    @abstractmethod
    async def failure(self, deadline: float) -> CallFailed:
        """Wait for the call to end, and return why it did."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    async def send(self, request: bytes, deadline: float) -> None: ...

    @abstractmethod
    async def receive(self, deadline: float) -> bytes: ...


class IdleStreams:
    """`IdleStreams` is a pool of open streams that no caller is using.

    Threads share it without a lock, because a stream belongs to the thread that pops it.
    """

    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._closed = False

    def take(self) -> Stream | None:
        while True:
            try:
                stream = self._streams.pop()
            except IndexError:
                return None
            if stream.usable:
                return stream
            stream.cancel()

    def put(self, stream: Stream) -> None:
        if len(self._streams) >= _MAX_IDLE_STREAMS:
            return stream.cancel()
        self._streams.append(stream)
        if self._closed:  # The pool was closed while the stream was in use.
            self.cancel()

    def cancel(self) -> None:
        with suppress(IndexError):
            while True:
                self._streams.pop().cancel()

    def close(self) -> None:
        self._closed = True
        self.cancel()


class Channel(ABC):
    """A `Channel` is a gRPC connection and its lanes, for one process and one event loop.

    Its calls raise CallFailed.
    """

    def __init__(self, lanes: LanePool, credentials: tuple[tuple[str, str], ...]) -> None:
        self.lanes, self.lane_caller = lanes, LaneCaller(lanes)
        self.servers = KnownServers()
        self._credentials = credentials
        self.idle = IdleStreams()
        self.backoff = Backoff()

    def has_idle_stream(self) -> bool:
        """Return whether a stream is open and idle, and discard those that have ended."""
        if stream := self.idle.take():
            self.idle.put(stream)
        return stream is not None

    def _metadata(self, rpc: Rpc) -> tuple[tuple[str, str], ...]:
        """Return a call's headers, which name the server instance that the streams lead to.

        A different server can then reject a call that a proxy has sent to it.
        """
        if rpc is rpcs.STREAM or not (instance := self.servers.current):
            return self._credentials
        return *self._credentials, (INSTANCE_HEADER, instance)

    def _call_options(self, rpc: Rpc, deadline: float) -> dict[str, Any]:
        return {"timeout": time_left(deadline), "metadata": self._metadata(rpc)}

    def cancel_idle(self) -> None:
        self.idle.cancel()

    def opening_permit(self, deadline: float) -> AbstractAsyncContextManager[None]:
        """Return a context that limits how many streams are opened at the same time."""
        return nullcontext()

    @abstractmethod
    def open_stream(self, rpc: Rpc = rpcs.STREAM) -> Stream: ...

    @abstractmethod
    async def unary(self, rpc: Rpc, request: bytes, deadline: float) -> bytes: ...

    @abstractmethod
    async def receive(self, rpc: Rpc, request: bytes, on_reply: OnReply, deadline: float) -> None:
        """Call a method that streams its replies."""

    @abstractmethod
    async def close(self) -> None: ...
