"""This module defines the channel and stream interfaces that hide gRPC's two APIs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from typing import Any

from hotrows._transport.backoff import Backoff
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc.known_servers import KnownServers
from hotrows._transport.grpc.silence import SilenceMonitor
from hotrows._transport.lanes.caller import LaneCaller
from hotrows._transport.lanes.pool import LanePool
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.waiting import Waiter
from hotrows._wire import protocol, rpcs
from hotrows._wire.grpc_calls import CallFailed, Metadata, proxy_in, time_left
from hotrows._wire.rpcs import Rpc

_MAX_IDLE_STREAMS = 1024


OnReply = Callable[[bytes], Awaitable[None]]


class Http2Connection:
    """An `Http2Connection` is one channel object of gRPC's, and the calls that are open on it."""

    def __init__(self, grpc_channel: Any) -> None:
        self.grpc = grpc_channel
        self.streams: set[Stream] = set()
        self.opening: dict[Stream, float] = {}  # When each of these began to wait for its headers.
        self.heard_at = -math.inf  # When the server last answered on this connection.
        self._other_calls: set[object] = set()

    def call_count(self) -> int:
        return len(self.streams) + len(self._other_calls)

    @contextmanager
    def call(self) -> Iterator[Any]:
        """Count a call that is not a `Stream`, and yield gRPC's channel to make it on."""
        self._other_calls.add(token := object())
        try:
            yield self.grpc
        finally:
            self._other_calls.discard(token)


class Stream(ABC):
    """A `Stream` is a streaming gRPC call, which usually carries one request at a time.

    Each caller has a stream to itself. A large reply thus delays no other caller, a late reply
    cannot reach the wrong caller, and no thread is needed to match replies to requests.
    """

    max_message_bytes = 0
    max_request_bytes = 0  # This leaves room for a StreamRequest around the request.
    epoch = 0
    instance = ""
    version = 0  # The version of the last write that this stream acknowledged.
    knows_features = False  # Whether the server knows `Features` and a lookup's `padding_id`.
    usable = True
    ended = False
    verifies: LanePool | None = None  # The lanes to stop trusting when this stream ends.
    used_at = -math.inf  # When its headers came, or when its last caller got an answer.
    proxy: str | None = None  # This describes the proxy that the stream passes through, if any.
    # If there is a proxy, these are the bytes of all requests, and when the last wait began.
    sent_bytes, waits_since = 0, -math.inf

    def __init__(self, connection: Http2Connection) -> None:
        self.connection = connection
        connection.streams.add(self)

    def _ended(self, _: object) -> None:
        self.usable, self.ended = False, True
        self.connection.streams.discard(self)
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
        self.closed = False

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
        if len(self._streams) >= _MAX_IDLE_STREAMS or not stream.usable:
            return stream.cancel()
        self._streams.append(stream)
        if self.closed:  # The pool was closed while the stream was in use.
            self.cancel()

    def remove(self, unwanted: Callable[[Stream], bool]) -> list[Stream]:
        """Take the unwanted streams out of the pool, and return them."""
        removed = []
        for stream in filter(unwanted, self._streams.copy()):
            with suppress(ValueError):  # A caller has just taken it.
                self._streams.remove(stream)
                removed.append(stream)
        return removed

    def cancel(self) -> None:
        with suppress(IndexError):
            while True:
                self._streams.pop().cancel()

    def close(self) -> None:
        self.closed = True
        self.cancel()


class Channel(ABC):
    """A `Channel` is a gRPC connection and its lanes, for one process and one event loop.

    Its calls raise CallFailed.
    """

    waiter: Waiter

    def __init__(self, endpoint: Endpoint, lanes: LanePool, policy: ConnectionPolicy) -> None:
        self._endpoint, self.policy = endpoint, policy
        self.monitor = SilenceMonitor(self)
        self.lanes, self.lane_caller = lanes, LaneCaller(lanes, self.monitor.unanswered)
        self.servers = KnownServers()
        self._credentials = endpoint.metadata
        self.idle = IdleStreams()
        # gRPC may not have noticed yet that the server is gone. A write on an old stream would then
        # have an unknown outcome, whereas nothing is sent on a new one until the server answers.
        lanes.on_lane_ended = self.idle.cancel
        self.backoff = Backoff()
        self._connections: set[Http2Connection] = set()
        self.connection = self.connect()  # New calls use this one. The monitor may replace it.

    async def handshake(self, stream: Stream, deadline: float) -> str | None:
        """Wait for the headers of a new stream, check them, and return their offer of lanes."""
        accept, limit, began = self.policy.accept, self.policy.open_seconds, time.monotonic()
        until = deadline if limit is None else min(deadline, began + limit)
        connection = stream.connection
        connection.opening[stream] = began
        try:
            self.monitor.check_openings()
            headers = dict(tuple(await stream.headers(until) or ()))
            if protocol.LIMIT_HEADER not in headers:
                raise await self._why_not_open(stream, until)
            stream.used_at = connection.heard_at = time.monotonic()
            if accept is not None:
                accept(headers)
        except BaseException as error:
            stream.cancel()
            if isinstance(error, CallFailed):
                if error.rejection or error.proxy:
                    connection.heard_at = time.monotonic()
                elif connection is not self.connection or time.monotonic() >= until:
                    raise CallFailed("DEADLINE_EXCEEDED") from None
            raise
        finally:
            del connection.opening[stream]
        stream.max_message_bytes = int(headers[protocol.LIMIT_HEADER])
        stream.max_request_bytes = stream.max_message_bytes + protocol.FRAMING_BYTES - 64
        stream.epoch = int(headers.get(protocol.EPOCH_HEADER, 0))
        stream.instance = headers.get(protocol.INSTANCE_HEADER, "")
        stream.knows_features = protocol.FEATURES_HEADER in headers
        stream.proxy = proxy_in(headers)
        return headers.get(protocol.LANE_HEADER)

    async def _why_not_open(self, stream: Stream, deadline: float) -> CallFailed:
        """Return why a stream ended without the server's headers.

        When a proxy answers a stream with an error page, gRPC sometimes reports only that the
        stream was removed. For a unary call, it reports the page's HTTP status.
        """
        failure = await stream.failure(deadline)
        if failure.status == "INTERNAL" and not failure.rejection:
            try:
                await self.unary(rpcs.GET_SHARD, b"", deadline)
            except CallFailed as unary_failure:
                return failure if unary_failure.rejection else unary_failure
        return failure

    def register(self, stream: Stream, offer: str | None) -> None:
        """Record which server a new stream for requests leads to, and accept its offer of lanes."""
        self.servers.record_stream(stream.instance)
        stream.verifies = self.lanes
        if not self.servers.alternating:
            self.lanes.set_offer(offer, stream.epoch, stream.max_request_bytes)

    async def new_stream(self, deadline: float) -> Stream:
        """Open a stream that is ready for requests."""
        stream = self.open_stream()
        self.register(stream, await self.handshake(stream, deadline))
        return stream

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
        return *self._credentials, (protocol.INSTANCE_HEADER, instance)

    def _call_options(self, rpc: Rpc, deadline: float) -> dict[str, Any]:
        return {"timeout": time_left(deadline), "metadata": self._metadata(rpc)}

    def cancel_idle(self) -> None:
        """End the streams that no caller is using."""
        self.monitor.cancel_probes()
        self.idle.cancel()

    def opening_permit(self, deadline: float) -> AbstractAsyncContextManager[None]:
        """Return a context that limits how many streams are opened at the same time."""
        return nullcontext()

    @abstractmethod
    def connect(self) -> Http2Connection:
        """Return a new connection, which closing this channel also closes."""

    @abstractmethod
    async def disconnect(self, connection: Http2Connection) -> None: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> bool:
        """Start work in the background, and return whether that was possible."""

    @abstractmethod
    def set_alarm(self, when: float, callback: Callable[[], None]) -> None:
        """Run a callback once, in place of any earlier alarm that has this callback."""

    @abstractmethod
    def open_stream(self, rpc: Rpc = rpcs.STREAM, on: Http2Connection | None = None) -> Stream: ...

    @abstractmethod
    async def unary(self, rpc: Rpc, request: bytes, deadline: float) -> bytes: ...

    @abstractmethod
    async def receive(self, rpc: Rpc, request: bytes, on_reply: OnReply, deadline: float) -> None:
        """Call a method that streams its replies."""

    @abstractmethod
    async def close(self) -> None: ...
