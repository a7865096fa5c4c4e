"""The transport to a server: what each kind of request sends, and makes of its reply."""

import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import ScanConsumer
from hotrows._common.errors import Conflict, Error, InvalidRequest, OutcomeUnknown, Reason, Timeout
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult, Version
from hotrows._transport import LoadCall, Transport
from hotrows._transport.connection import Caller
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc.channel import Channel, DuplexStream, Stream
from hotrows._transport.lanes.pool import LanePool
from hotrows._transport.load_call import RemoteLoad
from hotrows._wire import replies, requests
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.protocol import FRAMING_BYTES, new_write_id
from hotrows._wire.replies import decode_search
from hotrows._wire.requests import FirstAttempt, encode_search
from hotrows.v1 import hotrows_pb2 as pb

_SETTLE = 0.25  # Seconds that `wait_ready` gives a lane to open.
# A write of fewer bytes that is unanswered halfway to its deadline is sent again.
_RESEND_UP_TO = 1 << 20

_SEE_TABLES = "see tables(), or create a large table again with exist_ok=True and a longer timeout"
# Each method's reply and, if it makes a change, what to do about one whose outcome is unknown.
_METHODS: dict[str, tuple[Any, str | None]] = {
    "CreateTable": (pb.TableInfo, _SEE_TABLES),
    "DropTable": (pb.DropTableReply, _SEE_TABLES),
    "DropModel": (pb.DropModelReply, "see models()"),
    "Rollback": (pb.RollbackReply, "roll back again, which is safe"),
    "Snapshot": (pb.SnapshotReply, None),
    "GetTable": (pb.TableInfo, None),
    "GetModel": (pb.ModelInfo, None),
    "GetStatus": (pb.Status, None),
    "GetMetrics": (pb.Metrics, None),
    "ListReleases": (pb.Releases, None),
    **dict.fromkeys(
        ("GetShard", "NameCluster", "FinishSwitches", "DropSwitches"), (pb.Shard, None)
    ),
}


def _check_size(stream: Stream, size: int, fewer: str) -> None:
    # gRPC would end the call with no word of which limit it was.
    if size > stream.max_message_bytes + FRAMING_BYTES - 64:
        raise InvalidRequest(
            f"the request takes {size / 2**20:.4g} MiB, over the limit of "
            f"{stream.max_message_bytes / 2**20:.4g} MiB; send fewer {fewer} at a time, "
            "or raise the server's --max-message-mib. load() fills whole tables of any size"
        )


def _seconds_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-9)


def _dense_parts(
    stream: Stream, inputs: Iterable[Input], encode: Callable[[], requests.Parts]
) -> tuple[requests.Parts, int]:
    # First by the arrays alone, since a broadcast one could be too large to lay out.
    _check_size(stream, sum(getattr(each, "nbytes", 0) for each in inputs), "values")
    parts = encode()
    _check_size(stream, size := sum(map(len, parts)), "values")
    return parts, size


def request_for(
    stream: Stream, ops: requests.Parts, size: int, writes: bool, deadline: float
) -> bytes:
    _check_size(stream, size, "ids")
    field = requests.WRITE if writes else requests.READ
    return requests.encode_request(field, ops, size, _seconds_left(deadline))


class Remote(Caller, Transport):
    adopt = staticmethod(to_host)

    def __init__(self, endpoint: Endpoint, blocking: bool) -> None:
        super().__init__(endpoint, blocking)
        self._unacknowledged = UnacknowledgedWrites()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._endpoint, self._blocking)

    def __str__(self) -> str:
        return self._address

    def describe(self) -> str:
        why = self._channels.why_no_lane()
        return "lane" if why is None else f"grpc: {why}"

    async def reach(self, deadline: float) -> None:
        await self._read_by_grpc([], 0, [], deadline)

    async def settle(self, deadline: float) -> None:
        channel, until = self._channels.current(), min(deadline, time.monotonic() + _SETTLE)
        while channel.lanes.opening and time.monotonic() < until:
            await self.sleep(0.001)

    def lanes(self) -> LanePool:
        channel = self._channels.current()
        if time.monotonic() > channel.poll_at:
            channel.poll()
        return channel.lanes

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        ops, size = requests.encode_ops(plans)
        if self._endpoint.lanes:
            results = await self.lanes().read(ops, size, plans, deadline)
            if results is not None:
                return results
        return await self._read_by_grpc(ops, size, plans, deadline)

    def _read_by_grpc(
        self, ops: requests.Parts, size: int, plans: list[Plan], deadline: float
    ) -> Awaitable[list[ReadResult]]:
        async def send(_: Channel, stream: Stream) -> list[ReadResult]:
            request = request_for(stream, ops, size, False, deadline)
            return replies.decode_results(await stream.fetch(request, deadline), plans)

        return self._attempt(send, None, deadline, deadline)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        return await self.write_part(plans, write_id, 0, deadline)

    async def write_part(
        self, plans: list[Plan], write_id: str | None, digest: int, deadline: float
    ) -> int:
        """`digest` is that of the whole write, if this is a shard's part of a named one."""
        ops, size = requests.encode_ops(plans)
        name = write_id or new_write_id()
        first_attempt, attempts = self._unacknowledged.get(name), 0

        async def send(_: Channel, stream: Stream) -> int:
            nonlocal first_attempt, attempts
            attempts += 1
            identity = requests.encode_identity(name, first_attempt, digest)
            request = request_for(stream, [*ops, identity], size + len(identity), True, deadline)
            earlier, now = first_attempt, time.monotonic()
            first_attempt = earlier or FirstAttempt(stream.epoch, now, stream.version)
            until = deadline if earlier or size > _RESEND_UP_TO else (now + deadline) / 2
            try:
                version = replies.decode_version(await stream.exchange(request, until))
            except (Error, CallFailed) as failure:
                refusal = failure.refusal if isinstance(failure, CallFailed) else failure
                if refusal is not None and not isinstance(refusal, OutcomeUnknown):
                    first_attempt = earlier  # A refusal speaks for this sending alone.
                if refusal is None and time.monotonic() >= until:  # We cut it short ourselves.
                    raise CallFailed("DEADLINE_EXCEEDED") from None
                raise
            first_attempt, stream.version = None, version
            return version

        try:
            return await self._attempt(
                send, None, deadline, deadline, lambda: first_attempt is not None
            )
        except OutcomeUnknown as error:
            error.write_id = name  # A caller who sent it again under None would apply it twice.
            if error.reason == Reason.WRITE_ID_REUSED:
                first_attempt = (
                    None  # The write has applied, to a table that has been replaced since.
                )
                # The server cannot know whether this call or an earlier one applied it. If this
                # call sent it only once, it was an earlier one, and this call changed nothing.
                if attempts == 1:
                    raise error._as(Conflict) from None
            raise
        except Error as error:
            # These classes would have refused the unanswered sending as well.
            if first_attempt is None or isinstance(error, InvalidRequest | Conflict):
                raise
            why = "time ran out" if isinstance(error, Timeout) else str(error)
            unknown = OutcomeUnknown(
                f"the write was sent to {self._address} but not answered, and may have applied "
                f"({why})",
                advice="to apply it just once, pass its ops to this same client's write() with "
                f"write_id={name!r}",
                reason=Reason.WRITE_UNANSWERED,
                server=self._address,
            )
            unknown.write_id = name
            raise unknown from None
        finally:
            self._unacknowledged.set(name, first_attempt)

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        encode = functools.partial(requests.encode_compute, operator, inputs)
        return replies.decode_outputs(await self._dense("Compute", inputs, encode, deadline))

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        encode = functools.partial(requests.encode_run, name, inputs)

        async def send(_: Channel, stream: Stream) -> tuple[dict[str, Array], int]:
            parts, size = _dense_parts(stream, inputs.values(), encode)
            request = requests.encode_request(
                requests.RUN_MODEL, parts, size, _seconds_left(deadline)
            )
            return replies.decode_run(await stream.fetch(request, deadline))

        return await self._attempt(send, None, deadline, deadline)

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        encode = functools.partial(encode_search, plan)
        return decode_search(await self._dense("Search", [plan.queries], encode, deadline))

    def _dense(
        self,
        method: str,
        inputs: Iterable[Input],
        encode: Callable[[], requests.Parts],
        deadline: float,
    ) -> Awaitable[bytes]:
        """Make a call that takes Inputs and changes nothing."""

        async def send(channel: Channel, stream: Stream) -> bytes:
            parts, _ = _dense_parts(stream, inputs, encode)
            return await channel.unary(method, b"".join(parts), deadline)

        return self._attempt(send, None, deadline, deadline)

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        reply_type, if_unknown = _METHODS[method]

        async def send(channel: Channel, _: Stream) -> bytes:
            return await channel.unary(method, request.SerializeToString(), deadline)

        reply = await self._attempt(send, if_unknown, reach_by or deadline, deadline)
        return reply_type.FromString(reply)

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
            await channel.receive("Scan", message, lambda m: self.offload(take, m), deadline)
            if left != 0:
                raise CallFailed("UNAVAILABLE", "the scan ended early")

        await self._attempt(send, None, reach_by, deadline)

    async def load(self, reach_by: float) -> LoadCall:
        async def send(channel: Channel, _: Stream) -> DuplexStream:
            await self._open(stream := channel.open_duplex("Load"), reach_by)
            return stream

        return RemoteLoad(await self._attempt(send, None, reach_by, reach_by), self._address)


_MAX_LANES = 4096


class UnacknowledgedWrites:
    """By write id, so that a caller's own retry is as safe as the SDK's."""

    def __init__(self) -> None:
        self._open: dict[str, FirstAttempt] = {}
        self._lock = threading.Lock()

    def get(self, write_id: str) -> FirstAttempt | None:
        return self._open.get(write_id)

    def set(self, write_id: str, first_attempt: FirstAttempt | None) -> None:
        if first_attempt is None and write_id not in self._open:
            return
        with self._lock:
            self._open.pop(write_id, None)
            if first_attempt is not None:
                self._open[write_id] = first_attempt
            if len(self._open) > _MAX_LANES:
                del self._open[next(iter(self._open))]
