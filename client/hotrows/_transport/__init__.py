"""How a client reaches an engine. Deadlines are on `time.monotonic`, and may be infinite."""

from typing import Any, Protocol

from hotrows._common.arrays import Array
from hotrows._common.chunks import LoadRows, ScanConsumer
from hotrows._common.errors import NotFound
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult, Release, Version, release
from hotrows._common.settings import Settings
from hotrows._transport.waiting import ThreadLock as ThreadLock
from hotrows._transport.waiting import Waiter
from hotrows._wire.error_codec import error_from_proto
from hotrows.v1 import hotrows_pb2 as pb


def raise_if_error(reply: pb.LoadReply) -> pb.LoadReply:
    if reply.HasField("error"):
        raise error_from_proto(reply.error)
    return reply


class LoadCall(Protocol):
    """A call of the Load RPC. Each step gets a reply, in order; what is raised ends the call."""

    max_message_bytes: int

    async def send(self, step: pb.LoadRequest | LoadRows, deadline: float) -> None: ...

    async def receive(self, deadline: float) -> pb.LoadReply: ...

    async def commit(self, deadline: float) -> Version:
        await self.send(pb.LoadRequest(commit={}), deadline)
        return raise_if_error(await self.receive(deadline)).version

    def close(self) -> None: ...


class Transport(Protocol):
    """One that serves the blocking client blocks in these methods, and never suspends."""

    waiter: Waiter = Waiter(blocking=True)

    def adopt(self, value: Any) -> Array:
        """Turn anything array-like into an array that this transport can carry."""

    def describe(self) -> str:
        """Say how reads travel."""

    async def settle(self, deadline: float) -> None:
        """Give that a moment to be decided."""

    async def reach(self, deadline: float) -> None:
        """Raise unless the way that writes take is open."""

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
        """Run one of the service's administrative methods."""

    async def releases(self, deadline: float) -> list[Release]:
        reply = await self.call("ListReleases", pb.ListReleasesRequest(), deadline)
        return [release(each) for each in reply.releases]

    async def settings_of(self, table: str, deadline: float, reach_by: float) -> Settings | None:
        """Return those that a load which replaces this table would pass on."""
        try:
            info = await self.call("GetTable", pb.GetTableRequest(name=table), deadline, reach_by)
        except NotFound:
            return None
        return Settings.from_proto(info.settings)

    async def shard_statuses(self, deadline: float) -> dict[str, pb.Status]:
        return {}

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None: ...

    async def load(self, reach_by: float) -> LoadCall: ...

    async def close(self) -> None: ...
