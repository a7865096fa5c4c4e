"""The transport to one shard, which follows the shard if it moves."""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import numpy as np

from hotrows._common.errors import Error, OutcomeUnknown, Reason, Unavailable
from hotrows._common.planning.plan import PUT, Plan
from hotrows._transport.connection import Channels
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc.channel import Channel, DuplexStream, Stream
from hotrows._transport.remote import Remote, request_for
from hotrows._wire import requests
from hotrows._wire.grpc_calls import CallFailed
from hotrows._wire.protocol import EPOCH_HEADER
from hotrows.v1 import hotrows_pb2 as pb

# A pod that has gone may leave its address silent. After this long it is looked for elsewhere.
_OPEN_SECONDS = 2.0


class ShardClient(Remote):
    def __init__(
        self,
        endpoint: Endpoint,
        blocking: bool,
        shard: pb.Shard,
        seek: Callable[["ShardClient", float], Awaitable[None]],
    ) -> None:
        super().__init__(endpoint, blocking)
        self.index, self.max_message_bytes = shard.index, shard.max_message_bytes
        self._address = f"shard {self.index} at {endpoint.address}"
        self._epoch, self._relocate_if_due = shard.epoch, seek
        self.version: int | None = None
        """The newest that this client has seen."""
        self.mismatch: str | None = None
        """Why the server at its address is not taken for it, while that is so."""
        self.retired = False

    @property
    def address(self) -> str:
        return self._endpoint.address

    async def move(self, endpoint: Endpoint, shard: pb.Shard) -> None:
        if shard.epoch != self._epoch:
            self._epoch, self.version = shard.epoch, None
        self.mismatch, self.max_message_bytes = None, shard.max_message_bytes
        if endpoint.address != self.address:
            old, self._channels = self._channels, Channels(endpoint, self._blocking)
            self._endpoint, self._address = endpoint, f"shard {self.index} at {endpoint.address}"
            await old.close()

    def note_version(self, version: int) -> None:
        if self.version is None or version > self.version:
            self.version = version

    def is_connected(self) -> bool:
        return self._channels.current().poll()

    async def connect(self, deadline: float) -> None:
        async def send(_: Channel, __: Stream) -> None:
            pass

        await self._attempt(send, None, deadline, deadline)

    async def validate(self, plans: list[Plan], writes: bool, deadline: float) -> int:
        """Raise what one server with all the rows would, short of KeyNotFound.

        Return the digest of a write.
        """
        return (await self._validate(*requests.encode_ops(plans), writes, deadline)).digest

    async def check_write_id(
        self, tables: Iterable[str], write_id: str, digest: int, deadline: float
    ) -> bool:
        """Return whether this shard has a named write, or raise Conflict if the id is another's."""
        nothing = np.empty(0, np.int64), np.empty(0, np.float32)
        parts, size = requests.encode_ops([Plan(PUT, table, *nothing) for table in tables])
        identity = requests.encode_identity(write_id, None, digest)
        reply = await self._validate([*parts, identity], size + len(identity), True, deadline)
        return reply.applied

    async def _validate(
        self, parts: requests.Parts, size: int, writes: bool, deadline: float
    ) -> pb.CheckReply:
        async def send(channel: Channel, stream: Stream) -> bytes:
            request = request_for(stream, parts, size, writes, deadline)
            return await channel.unary("Check", request, deadline)

        return pb.CheckReply.FromString(await self._attempt(send, None, deadline, deadline))

    def drop_doubt(self, write_id: str) -> None:
        self._unacknowledged.set(write_id, None)

    async def start_scan(
        self, request: pb.ScanRequest, reach_by: float, deadline: float
    ) -> tuple[DuplexStream, bytes]:
        """Return a call whose replies come as they are asked for, and the first of them."""

        async def send(channel: Channel, _: Stream) -> tuple[DuplexStream, bytes]:
            stream = channel.open_duplex("Scan")
            try:
                await stream.send(request.SerializeToString(), deadline)
                return stream, await stream.receive(deadline)
            except BaseException:
                stream.cancel()
                raise

        return await self._attempt(send, None, reach_by, deadline)

    async def _open(self, stream: Stream, deadline: float) -> dict[str, Any]:
        until = min(deadline, time.monotonic() + _OPEN_SECONDS)
        try:
            return await super()._open(stream, until)
        except CallFailed as failure:
            if failure.refusal is None and time.monotonic() >= until:
                raise CallFailed("DEADLINE_EXCEEDED") from None
            raise

    def _accept(self, headers: dict[str, Any]) -> None:
        if int(headers.get(EPOCH_HEADER, 0)) != self._epoch:
            self.mismatch = self.mismatch or "another server answers there"
            raise Unavailable(self.mismatch)

    async def _pause(self, seconds: float, cause: str | None, deadline: float) -> None:
        if not self.retired:
            await self._relocate_if_due(self, deadline)
        if self.retired:
            raise MembershipChanged(f"other servers have taken the place of {self}; try again")
        await super()._pause(seconds, cause, deadline)

    def _gave_up(self, cause: str | None, deadline: float) -> Error:
        if self.mismatch is not None:
            return Unavailable(f"{self} is unavailable: {self.mismatch}", server=str(self))
        return super()._gave_up(cause, deadline)


class MembershipChanged(Error):
    """Other servers have taken the place of the shards, as after a reshard."""


class NotSharded(MembershipChanged):
    """The name leads to a server with whole tables."""


def write_predates_reshard(write_id: str) -> OutcomeUnknown:
    error = OutcomeUnknown(
        "this write was sent to servers that others have since taken the place of, as after a "
        "reshard, so nothing tells what became of it",
        advice="it was not sent again",
        reason=Reason.WRITE_FORGOTTEN,
    )
    error.write_id = write_id
    return error
