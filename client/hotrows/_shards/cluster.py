"""This module implements the transport to a cluster of shards."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import ScanConsumer
from hotrows._common.errors import Error, InvalidRequest
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult, Release, Version, release
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import WHY_NO_MODELS
from hotrows._shards import reads, scans, searches, switching, tables
from hotrows._shards.discovery import ShardDiscovery
from hotrows._shards.failures import on_each
from hotrows._shards.features import tables_of
from hotrows._shards.layouts import LayoutCache, Layouts, StaleLayout
from hotrows._shards.loads import ShardedLoad
from hotrows._shards.shard_client import MembershipChanged, NotSharded, ShardClient
from hotrows._shards.writes import IncompleteWrites, ShardedWriter
from hotrows._transport import LoadCall, Transport
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.remote import Remote
from hotrows._transport.waiting import ShieldedTasks, Waiter
from hotrows.v1 import hotrows_pb2 as pb

_T = TypeVar("_T")


class _Membership(NamedTuple):
    """A `_Membership` holds the state that is valid for only one set of servers."""

    clients: list[ShardClient]
    layouts: LayoutCache
    writes: ShardedWriter


class _VersionReply(NamedTuple):
    """A `_VersionReply` replaces a protobuf reply, which cannot hold a version for each shard."""

    version: Version


class Cluster(Transport):
    """A `Cluster` is the transport that splits requests among shards and merges their replies."""

    to_array = staticmethod(to_host)

    def __init__(
        self, endpoints: Sequence[Endpoint], blocking: bool, incomplete: IncompleteWrites
    ) -> None:
        self._endpoints, self._blocking, self._incomplete = endpoints, blocking, incomplete
        self._discovery = ShardDiscovery(endpoints, blocking)
        self._shards: _Membership | None = None
        self.waiter = Waiter(blocking)
        self._tasks = ShieldedTasks(blocking)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster, (self._endpoints, self._blocking, {})

    def __str__(self) -> str:
        return str(self._discovery)

    def describe(self) -> str:
        if not (clients := self._discovery.clients):
            return Remote(self._endpoints[0], self._blocking).describe()
        return next((way for each in clients if (way := each.remote.describe()) != "lane"), "lane")

    async def _find(self, reach_by: float) -> _Membership:
        clients = await self._discovery.find(reach_by)
        if (shards := self._shards) is None or shards.clients is not clients:
            layouts = LayoutCache(clients)
            writes = ShardedWriter(layouts, self._incomplete, self._tasks)
            shards = self._shards = _Membership(clients, layouts, writes)
            # If a shard cannot finish a switch, the calls that depend on it report that.
            with contextlib.suppress(Error):
                await switching.resolve_staged(clients, reach_by, reach_by)
        return shards

    async def _on_shards(self, work: Callable[[_Membership], Awaitable[_T]], reach_by: float) -> _T:
        """Run `work` on the current shards, and repeat it if the membership changes."""
        while True:
            try:
                shards = self._shards
                if shards is None or shards.clients is not self._discovery.clients:
                    shards = await self._find(reach_by)
                return await work(shards)
            except NotSharded:
                raise
            except MembershipChanged:  # Nothing was changed, so the call is safe to repeat.
                continue

    def _with_layouts(
        self,
        names: Sequence[str],
        ops: Sequence[int],
        work: Callable[[list[ShardClient], Any, Layouts, float], Awaitable[_T]],
        request: object,
        deadline: float,
    ) -> Awaitable[_T]:
        """Run `work` with the layouts of these tables, and repeat it if a layout is stale.

        `ops` is as for `LayoutCache.of`.
        """

        async def consistently(shards: _Membership) -> _T:
            while True:
                layouts = await shards.layouts.of(names, ops, deadline)
                try:
                    return await work(shards.clients, request, layouts, deadline)
                except StaleLayout:
                    shards.layouts.forget(names)

        return self._on_shards(consistently, deadline)

    async def _on_each(self, work: Callable[[ShardClient], Any], reach_by: float) -> list[Any]:
        return await self._on_shards(lambda shards: on_each(shards.clients, work), reach_by)

    async def wait_for_lane(self, deadline: float) -> None:
        await self._on_each(lambda client: client.remote.wait_for_lane(deadline), deadline)

    async def reach(self, deadline: float) -> None:
        await self._on_each(lambda client: client.remote.reach(deadline), deadline)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        return await self._with_layouts(*tables_of(plans), reads.read, plans, deadline)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        return await self._on_shards(lambda s: s.writes.write(plans, write_id, deadline), deadline)

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        read = [plan.queries.table] if isinstance(plan.queries, Plan) else []
        names = [*read, plan.table]
        return await self._with_layouts(names, range(len(read)), searches.search, plan, deadline)

    async def _reject_models(self, deadline: float) -> Error:
        await self._find(deadline)  # The address may lead to whole tables by now.
        return InvalidRequest(WHY_NO_MODELS)

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        raise await self._reject_models(deadline)

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        raise await self._reject_models(deadline)

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        reach = reach_by or deadline

        async def run(shards: _Membership) -> Any:
            clients, layouts, _ = shards
            if method == "GetTable":
                return tables.total(await layouts.infos(request.name, reach, deadline))
            if method == "CreateTable":
                return await self._tasks.run(tables.create(layouts, request, deadline))
            if method == "DropTable":
                return await self._tasks.run(tables.drop(layouts, request, deadline))
            if method == "Rollback":
                with contextlib.closing(await ShardedLoad.open(clients, reach)) as draft:
                    step = pb.LoadRequest(rollback=request.release, force=request.force)
                    await draft.request(step, deadline)
                    return _VersionReply(await draft.commit(deadline))
            if method == "GetMetrics":
                raise InvalidRequest("each shard has metrics of its own; ask one by its address")
            if method not in ("GetStatus", "Snapshot"):
                raise InvalidRequest(WHY_NO_MODELS)
            replies = await on_each(
                clients, lambda c: c.remote.call(method, request, deadline, reach)
            )
            if method == "GetStatus":
                return tables.total_status(replies)
            return _VersionReply(tuple(reply.version for reply in replies))

        return await self._on_shards(run, reach)

    async def settings_of(self, table: str, deadline: float, reach_by: float) -> Settings | None:
        """Return the table's settings on the first shard that has it.

        The shards need not agree, because a load is the way to repair a table that differs among
        them.
        """
        parts = await self._on_shards(
            lambda s: s.layouts.parts(table, reach_by, deadline), reach_by
        )
        found = (part.settings for part in parts if isinstance(part, pb.TableInfo))
        return next(map(Settings.from_proto, found), None)

    async def shard_statuses(self, deadline: float) -> dict[str, pb.Status]:
        async def status(client: ShardClient) -> tuple[str, pb.Status]:
            reply = await client.remote.call("GetStatus", pb.GetStatusRequest(), deadline)
            return client.address, reply

        return dict(await self._on_each(status, deadline))

    async def releases(self, deadline: float) -> list[Release]:
        async def list_on(client: ShardClient) -> Any:
            reply = await client.remote.call("ListReleases", pb.ListReleasesRequest(), deadline)
            return reply.releases

        async def listing(shards: _Membership) -> list[Release]:
            clients = shards.clients
            first = await list_on(clients[0])
            await switching.resolve_staged(clients, deadline, deadline)
            others = await on_each(clients[1:], list_on)
            return [release(each, _versions(at, first, others)) for at, each in enumerate(first)]

        return await self._on_shards(listing, deadline)

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        async def run(shards: _Membership) -> None:
            while True:
                try:
                    return await scans.scan(shards.clients, request, into, reach_by, deadline)
                except StaleLayout:
                    await shards.layouts.infos(request.table, reach_by, deadline)

        await self._on_shards(run, reach_by)

    async def load(self, reach_by: float) -> LoadCall:
        return await self._on_shards(lambda s: ShardedLoad.open(s.clients, reach_by), reach_by)

    async def close(self) -> None:
        await self._tasks.finish()
        await self._discovery.close()


def _versions(
    at: int, first: Sequence[pb.Release], others: Sequence[Sequence[pb.Release]]
) -> Version:
    """Return each shard's version of the release `first[at]`, or 0 for a shard that lacks it."""
    name = first[at].name
    # A name can recur after a rollback, and the other shards may have newer releases by now. So
    # count occurrences of the name from the oldest.
    older = sum(each.name == name for each in first[at + 1 :])
    found = ([e.version for e in reversed(other) if e.name == name][older:] for other in others)
    return first[at].version, *(versions[0] if versions else 0 for versions in found)
