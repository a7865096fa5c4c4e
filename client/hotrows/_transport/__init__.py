"""This package defines how a client reaches an engine, and implements that for one server.

Deadlines are times on `time.monotonic`, and may be infinite. A long call has two: `reach_by` limits
how long it tries to reach the server, and `deadline` limits the whole call.
"""

from typing import Any, Protocol

from hotrows._common.arrays import Array
from hotrows._common.chunks import LoadRows, ScanConsumer
from hotrows._common.errors import NotFound
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult, Release, Version, release
from hotrows._common.settings import Settings
from hotrows._transport.waiting import Waiter
from hotrows._wire.error_codec import error_from_proto
from hotrows.v1 import hotrows_pb2 as pb


def raise_if_error(reply: pb.LoadReply) -> pb.LoadReply:
    if reply.HasField("error"):
        raise error_from_proto(reply.error)
    return reply


class LoadCall(Protocol):
    """A `LoadCall` is one open call of the Load RPC.

    Each step gets one reply, in order. An exception from a method ends the call.
    """

    max_message_bytes: int

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None: ...

    async def receive(self, deadline: float) -> pb.LoadReply: ...

    async def request(self, step: pb.LoadRequest, deadline: float) -> pb.LoadReply:
        """Send a step when no other awaits a reply. Return its reply, or raise its error."""
        await self.send(step, deadline)
        return raise_if_error(await self.receive(deadline))

    async def commit(self, deadline: float) -> Version:
        return (await self.request(pb.LoadRequest(commit={}), deadline)).version

    def close(self) -> None: ...


class Transport(Protocol):
    """A `Transport` carries a client's requests to a server, a cluster or an in-process engine.

    The transport of a blocking client blocks in its coroutines, and never suspends.
    """

    waiter: Waiter = Waiter(blocking=True)

    def to_array(self, value: Any) -> Array:
        """Turn anything array-like into an array that this transport can carry."""

    def describe(self) -> str:
        """Return how calls travel, as `Client.transport` reports it."""

    async def wait_for_lane(self, deadline: float) -> None:
        """Wait briefly for a lane that is being opened, so that `describe` is up to date."""

    async def reach(self, deadline: float) -> None:
        """Raise unless the server answers by gRPC, which is how retries travel."""

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]: ...

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version: ...

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]: ...

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        """Return the outputs and the version."""

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult: ...

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        """Send the request of an administrative RPC, and return its reply."""

    async def releases(self, deadline: float) -> list[Release]:
        reply = await self.call("ListReleases", pb.ListReleasesRequest(), deadline)
        return [release(each) for each in reply.releases]

    async def settings_of(self, table: str, deadline: float, reach_by: float) -> Settings | None:
        """Return the settings that a replacement of this table would inherit, if it exists."""
        try:
            info = await self.call("GetTable", pb.GetTableRequest(name=table), deadline, reach_by)
        except NotFound:
            return None
        return Settings.from_proto(info.settings)

    async def shard_statuses(self, deadline: float) -> dict[str, pb.Status]:
        """Return each shard's status by its address. The result is empty without shards."""
        return {}

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None: ...

    async def load(self, reach_by: float) -> LoadCall: ...

    async def close(self) -> None: ...
