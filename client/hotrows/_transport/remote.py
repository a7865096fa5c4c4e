"""This module implements the transport to one server."""

import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import ScanConsumer
from hotrows._common.errors import Conflict, Error, InvalidRequest, OutcomeUnknown, Reason, Timeout
from hotrows._common.planning.compute import Input, reads_in
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult
from hotrows._transport import LoadCall, Transport
from hotrows._transport.connection import (
    Connection,
    check_size,
    check_supported,
    stream_request,
)
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc.channel import Channel, Stream
from hotrows._transport.lanes.caller import USE_GRPC
from hotrows._transport.load_call import RemoteLoad
from hotrows._transport.policy import ConnectionPolicy
from hotrows._wire import replies, requests, rpcs
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.lane_frames import Method
from hotrows._wire.lane_socket import Lane
from hotrows._wire.protocol import new_write_id
from hotrows._wire.requests import FirstAttempt, Parts
from hotrows.v1 import hotrows_pb2 as pb

_LANE_WAIT_SECONDS = 0.25  # How long `wait_ready` waits for a lane to open.
# A write that fits in one packet is sent again if it has no reply halfway to its deadline. A larger
# one may still be on its way. With a short timeout, so may the reply.
_RESEND_UP_TO_BYTES, _RESEND_FROM_SECONDS = 1024, 3.0
_MAX_UNACKNOWLEDGED = 4096
_ID_BYTES = 160  # A write's id and digest add at most this much to its ops.

_Carrier = Lane | Stream
# This function takes a write's parts, their size and when to stop waiting, and returns its version.
_SendWrite = Callable[[Parts, int, float], Awaitable[int]]


class UnacknowledgedWrites:
    """`UnacknowledgedWrites` remembers the writes that got no reply, and so may have applied.

    It maps each write id to the first attempt, so that a caller's own retry is as safe as the
    SDK's.
    """

    def __init__(self) -> None:
        self._first_attempts: dict[str, FirstAttempt] = {}
        self._lock = threading.Lock()

    def get(self, write_id: str) -> FirstAttempt | None:
        return self._first_attempts.get(write_id)

    def set(self, write_id: str, first_attempt: FirstAttempt | None) -> None:
        """Remember a write's first attempt, or forget the write if given None."""
        if first_attempt is None and write_id not in self._first_attempts:
            return
        with self._lock:
            self._first_attempts.pop(write_id, None)
            if first_attempt is not None:
                self._first_attempts[write_id] = first_attempt
            if len(self._first_attempts) > _MAX_UNACKNOWLEDGED:
                del self._first_attempts[next(iter(self._first_attempts))]


class Remote(Transport):
    """A `Remote` is the transport to one server. It encodes each request and decodes its reply."""

    to_array = staticmethod(to_host)

    def __init__(
        self, endpoint: Endpoint, blocking: bool, policy: ConnectionPolicy | None = None
    ) -> None:
        self.connection = Connection(endpoint, blocking, policy or ConnectionPolicy())
        self.waiter = self.connection.waiter
        self.unacknowledged = UnacknowledgedWrites()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.connection.endpoint, self.connection.blocking)

    def __str__(self) -> str:
        return self.connection.name

    def describe(self) -> str:
        why = self.connection.channels.why_no_lane()
        return "lane" if why is None else f"grpc: {why}"

    async def reach(self, deadline: float) -> None:
        await self.connection.read_by_grpc([], 0, [], deadline)

    async def wait_for_lane(self, deadline: float) -> None:
        lanes = self.connection.channels.current().lanes
        until = min(deadline, time.monotonic() + _LANE_WAIT_SECONDS)
        while lanes.opening and time.monotonic() < until:
            await self.waiter.sleep(0.001)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        return await self.connection.read(plans, deadline)

    async def write(
        self, plans: list[Plan], write_id: str | None, deadline: float, digest: int = 0
    ) -> int:
        """Send a write until it is acknowledged. The server deduplicates it by its id.

        If these ops are one shard's part of a named write, `digest` identifies the whole write.
        """
        ops, size = requests.encode_ops(plans)
        name = write_id or new_write_id()
        first_attempt = earlier = self.unacknowledged.get(name)
        attempts = 0

        async def attempt(server: _Carrier, exchange: _SendWrite) -> int:
            nonlocal first_attempt, earlier, attempts
            attempts += 1
            identity = requests.encode_identity(name, first_attempt, digest)
            earlier, now = first_attempt, time.monotonic()
            first_attempt = earlier or FirstAttempt(server.epoch, now, server.version)
            waits = earlier or size > _RESEND_UP_TO_BYTES or deadline - now < _RESEND_FROM_SECONDS
            until = deadline if waits else (now + deadline) / 2
            try:
                version = await exchange([*ops, identity], size + len(identity), until)
            except (Error, CallFailed) as failure:
                rejection = failure.rejection if isinstance(failure, CallFailed) else failure
                if rejection is not None and not isinstance(rejection, OutcomeUnknown):
                    first_attempt = earlier  # A rejection says nothing about earlier attempts.
                if rejection is None and time.monotonic() >= until:  # The SDK's own timer ended it.
                    raise CallFailed("DEADLINE_EXCEEDED") from None
                raise
            first_attempt, server.version = None, version
            return version

        async def by_lane(lane: Lane, body: Parts, size: int, until: float) -> int:
            return (await lanes.run(lane, Method.WRITE, body, size, None, deadline, until))[1]

        async def by_grpc(stream: Stream, body: Parts, size: int, until: float) -> int:
            check_supported(stream, plans)
            request = stream_request(stream, requests.WRITE, body, size, deadline)
            return replies.decode_version(await stream.exchange(request, until))

        try:
            # Every retry goes by gRPC, whose streams tell whether the server is still the same.
            lanes = self.connection.lanes()
            if first_attempt is None and (
                lane := await lanes.pool.take(size + _ID_BYTES, deadline)
            ):
                try:
                    return await attempt(lane, functools.partial(by_lane, lane))
                except USE_GRPC:
                    pass
            return await self.connection.run(
                lambda _, stream: attempt(stream, functools.partial(by_grpc, stream)),
                deadline,
                deadline,
                size,
                lambda: first_attempt is not None,
            )
        except OutcomeUnknown as error:
            # The caller needs the id, because a retry without it could apply twice.
            error.write_id = name
            if error.reason == Reason.WRITE_ID_REUSED:
                # The write has applied, to a table that has been replaced since.
                first_attempt = None
                # The server cannot know whether this call or an earlier one applied it. If this
                # call sent it only once, it was an earlier one, and this call changed nothing.
                if attempts == 1:
                    raise error._as(Conflict) from None
            raise
        except Error as error:
            # The server would also have rejected the unanswered attempt with these errors.
            rejected = isinstance(error, InvalidRequest | Conflict)
            if rejected and error.reason == Reason.PROXY_REJECTED:
                # The last attempt was too large for a proxy, but an earlier one may have applied.
                first_attempt, rejected = earlier, False
            if first_attempt is None or rejected:
                raise
            why = "time ran out" if isinstance(error, Timeout) else str(error)
            unknown = OutcomeUnknown(
                f"the write was sent to {self} but not answered, and may have applied ({why})",
                advice="to apply it just once, pass its ops to this same client's write() with "
                f"write_id={name!r}",
                reason=Reason.WRITE_UNANSWERED,
                server=self.connection.name,
            )
            unknown.write_id = name
            raise unknown from None
        finally:
            self.unacknowledged.set(name, first_attempt)

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        encode = functools.partial(requests.encode_compute, operator, inputs)
        return replies.decode_outputs(await self._query(Method.COMPUTE, inputs, encode, deadline))

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        encode = functools.partial(requests.encode_run, name, inputs)
        reply = await self._query(Method.RUN_MODEL, inputs.values(), encode, deadline)
        return replies.decode_run(reply)

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        encode = functools.partial(requests.encode_search, plan)
        reply = await self._query(Method.SEARCH, [plan.queries], encode, deadline)
        return replies.decode_search(reply)

    async def _query(
        self, method: Method, inputs: Iterable[Input], encode: Callable[[], Parts], deadline: float
    ) -> Any:
        """Send a request that has dense inputs and changes nothing, and return its reply."""
        # The arrays are checked before they are encoded, because a broadcast could be too large to
        # copy.
        array_bytes = sum([getattr(each, "nbytes", 0) for each in inputs])
        lanes = self.connection.lanes()
        parts = encode() if array_bytes <= lanes.pool.max_request_bytes else None
        if parts and (lane := await lanes.pool.take(size := sum(map(len, parts)), deadline)):
            try:
                return (await lanes.run(lane, method, parts, size, None, deadline, deadline))[3]
            except USE_GRPC:
                pass

        async def send(channel: Channel, stream: Stream) -> Any:
            check_size(stream, array_bytes, "values")
            check_supported(stream, reads_in(inputs))
            body = parts or encode()
            check_size(stream, size := sum(map(len, body)), "values")
            if method is not Method.RUN_MODEL:
                rpc = rpcs.SEARCH if method is Method.SEARCH else rpcs.COMPUTE
                return await channel.unary(rpc, b"".join(body), deadline)
            request = stream_request(stream, requests.RUN_MODEL, body, size, deadline)
            return replies.unwrap_run(await stream.exchange(request, deadline))

        on_stream = None
        if method is Method.RUN_MODEL:
            on_stream = sum(map(len, parts)) if parts else array_bytes
        return await self.connection.run(send, deadline, deadline, on_stream)

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        rpc = rpcs.RPCS[method]

        async def send(channel: Channel, _: Stream) -> bytes:
            return await channel.unary(rpc, request.SerializeToString(), deadline)

        reply = await self.connection.run(
            send, reach_by or deadline, deadline, advice_if_unanswered=rpc.advice_if_unanswered
        )
        return rpc.reply_type.FromString(reply)

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        left: int | None = None

        def take(message: bytes) -> None:
            nonlocal left
            header, chunk = replies.decode_chunk(message)
            if header is not None:
                into.begin(header)
                left = header.num_rows
            into.add(chunk)
            left = (left or 0) - len(chunk.rows)

        async def send(channel: Channel, _: Stream) -> None:
            nonlocal left
            left, message = None, request.SerializeToString()
            await channel.receive(
                rpcs.SCAN, message, lambda m: self.waiter.offload(take, m), deadline
            )
            if left != 0:
                raise CallFailed("UNAVAILABLE", "the scan ended early")

        await self.connection.run(send, reach_by, deadline)

    async def load(self, reach_by: float) -> LoadCall:
        async def send(channel: Channel, _: Stream) -> RemoteLoad:
            await channel.handshake(stream := channel.open_stream(rpcs.LOAD), reach_by)
            return RemoteLoad(stream, self.connection.name, channel.monitor)

        return await self.connection.run(send, reach_by, reach_by)

    async def close(self) -> None:
        await self.connection.channels.close()
