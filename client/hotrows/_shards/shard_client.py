"""This module implements the connection to one shard of a cluster."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import numpy as np

from hotrows._common.errors import Error, OutcomeUnknown, Reason, Unavailable
from hotrows._common.planning.plan import PUT, Plan
from hotrows._transport.connection import stream_request
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc.channel import Channel, Stream
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.remote import Remote
from hotrows._wire import requests, rpcs
from hotrows._wire.protocol import EPOCH_HEADER
from hotrows._wire.requests import Parts
from hotrows.v1 import hotrows_pb2 as pb

# The address of a deleted pod may never answer. After this long, the shard is looked for elsewhere.
_OPEN_SECONDS = 2.0

# This callback looks for moved shards. It takes whether the wrong server answered, and a deadline.
Relocate = Callable[[bool, float], Awaitable[None]]


class MembershipChanged(Error):
    """A `MembershipChanged` signals that other servers have replaced the shards."""


class NotSharded(MembershipChanged):
    """A `NotSharded` signals that the cluster's name leads to one server with whole tables."""


def write_predates_reshard(write_id: str) -> OutcomeUnknown:
    """Return the error for a retry of a write that was first sent to servers since replaced."""
    error = OutcomeUnknown(
        "this write was sent to servers that others have since taken the place of, as after a "
        "reshard, so nothing tells what became of it",
        advice="it was not sent again",
        reason=Reason.WRITE_FORGOTTEN,
    )
    error.write_id = write_id
    return error


class ShardTracker:
    """A `ShardTracker` checks that a shard's address still leads to the same run of that shard.

    It supplies the connection's policy, and has no reference to the `ShardClient`, so that a client
    that is dropped closes at once.
    """

    def __init__(self, epoch: int, relocate: Relocate) -> None:
        self.epoch, self._relocate = epoch, relocate
        self.mismatch: str | None = None  # Why the server at the address is not accepted.
        self.retired = False  # The cluster's membership has changed.

    def policy(self, index: int, on_unanswered: Callable[[float], None]) -> ConnectionPolicy:
        return ConnectionPolicy(
            accept=self._accept,
            before_retry=self._before_retry,
            why_unavailable=lambda: self.mismatch,
            on_unanswered=on_unanswered,
            open_seconds=_OPEN_SECONDS,
            name_prefix=f"shard {index} at ",
        )

    def _accept(self, headers: dict[str, Any]) -> None:
        if int(headers.get(EPOCH_HEADER, 0)) != self.epoch:
            self.mismatch = self.mismatch or "another server answers there"
            raise Unavailable(self.mismatch)

    async def _before_retry(self, name: str, deadline: float) -> None:
        if not self.retired:
            await self._relocate(self.mismatch is not None, deadline)
        if self.retired:
            raise MembershipChanged(f"other servers have taken the place of {name}; try again")


class ShardClient:
    """A `ShardClient` holds the transport to one shard, and follows the shard if it moves."""

    def __init__(
        self,
        endpoint: Endpoint,
        blocking: bool,
        shard: pb.Shard,
        relocate: Relocate,
        on_unanswered: Callable[[float], None],
    ) -> None:
        self.index, self.max_message_bytes = shard.index, shard.max_message_bytes
        self.tracker = ShardTracker(shard.epoch, relocate)
        self.remote = Remote(endpoint, blocking, self.tracker.policy(shard.index, on_unanswered))
        self.connection, self.waiter = self.remote.connection, self.remote.waiter
        self.version: int | None = None  # The shard's newest version that this client has seen.

    def __str__(self) -> str:
        return self.connection.name

    @property
    def address(self) -> str:
        return self.connection.endpoint.address

    async def move(self, endpoint: Endpoint, shard: pb.Shard) -> None:
        """Accept the server at `endpoint` as this shard, which may have restarted or moved."""
        if shard.epoch != self.tracker.epoch:
            self.tracker.epoch, self.version = shard.epoch, None
        self.tracker.mismatch, self.max_message_bytes = None, shard.max_message_bytes
        if endpoint.address != self.address:
            await self.connection.move_to(endpoint)

    def note_version(self, version: int) -> None:
        if self.version is None or version > self.version:
            self.version = version

    def is_connected(self) -> bool:
        return self.connection.channels.current().has_idle_stream()

    async def connect(self, deadline: float) -> None:
        async def send(_: Channel, __: Stream) -> None:
            pass

        await self.connection.run(send, deadline, deadline)

    async def check_write_id(
        self, tables: Iterable[str], write_id: str, digest: int, deadline: float
    ) -> bool:
        """Return whether this shard has applied a named write.

        Raise Conflict if a different write has used the id.
        """
        nothing = np.empty(0, np.int64), np.empty(0, np.float32)
        parts, size = requests.encode_ops([Plan(PUT, table, *nothing) for table in tables])
        identity = requests.encode_identity(write_id, None, digest)
        reply = await self.check(requests.WRITE, [*parts, identity], size + len(identity), deadline)
        return reply.applied

    async def check(self, field: int, parts: Parts, size: int, deadline: float) -> pb.CheckReply:
        """Have this shard validate, and not run, the StreamRequest that has `parts` in `field`."""

        async def send(channel: Channel, stream: Stream) -> bytes:
            request = stream_request(stream, field, parts, size, deadline)
            return await channel.unary(rpcs.CHECK, request, deadline)

        return pb.CheckReply.FromString(await self.connection.run(send, deadline, deadline))

    async def start_scan(
        self, request: pb.ScanRequest, reach_by: float, deadline: float
    ) -> tuple[Stream, bytes]:
        """Start a scan. Return its stream, from which the caller pulls, and its first reply."""

        async def send(channel: Channel, _: Stream) -> tuple[Stream, bytes]:
            stream = channel.open_stream(rpcs.SCAN)
            try:
                await stream.send(request.SerializeToString(), deadline)
                return stream, await stream.receive(deadline)
            except BaseException:
                stream.cancel()
                raise

        return await self.connection.run(send, reach_by, deadline)
