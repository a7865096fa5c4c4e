"""The transport to a cluster of shards."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
from hotrows._shards.failures import results_of
from hotrows._shards.layouts import Layout, Layouts, Stale
from hotrows._shards.loads import ShardedLoad
from hotrows._shards.shard_client import NoShards, Regrouped, ShardClient
from hotrows._shards.writes import Unsettled, Writes
from hotrows._transport import LoadCall, Transport, checked
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.remote import Remote
from hotrows._transport.waiting import Changes, Waiting
from hotrows.v1 import hotrows_pb2 as pb

_T = TypeVar("_T")


class _Shards(NamedTuple):
    """All that holds only for one set of servers."""

    members: list[ShardClient]
    layouts: Layouts
    writes: Writes


class _Versioned(NamedTuple):
    """In place of a reply that has room for one version."""

    version: Version


class Cluster(Waiting, Transport):
    adopt = staticmethod(to_host)

    def __init__(self, endpoints: Sequence[Endpoint], blocking: bool, unsettled: Unsettled) -> None:
        self._endpoints, self._blocking, self._unsettled = endpoints, blocking, unsettled
        self._roster = ShardDiscovery(endpoints, blocking)
        self._shards: _Shards | None = None
        self._changes = Changes(blocking)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster, (self._endpoints, self._blocking, {})

    def __str__(self) -> str:
        return str(self._roster)

    def describe(self) -> str:
        if not (members := self._roster.members):
            return Remote(self._endpoints[0], self._blocking).describe()
        return next((way for each in members if (way := each.describe()) != "lane"), "lane")

    async def _find(self, reach_by: float) -> _Shards:
        members = await self._roster.find(reach_by)
        if (shards := self._shards) is None or shards.members is not members:
            layouts = Layouts(members)
            writes = Writes(members, layouts, self._unsettled, self._changes)
            shards = self._shards = _Shards(members, layouts, writes)
            # A shard that cannot follow is named by the calls that need it to.
            with contextlib.suppress(Error):
                await switching.settle(members, reach_by, reach_by)
        return shards

    async def _on_shards(self, work: Callable[[_Shards], Awaitable[_T]], reach_by: float) -> _T:
        while True:
            try:
                shards = self._shards
                if shards is None or shards.members is not self._roster.members:
                    shards = await self._find(reach_by)
                return await work(shards)
            except NoShards:
                raise
            except Regrouped:  # Like any error but OutcomeUnknown, it says that nothing changed.
                continue

    def _on_tables(
        self,
        names: Sequence[str],
        ops: int,
        work: Callable[[list[ShardClient], Any, Mapping[str, Layout], float], Awaitable[_T]],
        what: object,
        deadline: float,
    ) -> Awaitable[_T]:
        async def consistently(shards: _Shards) -> _T:
            while True:
                layouts = await shards.layouts.of(names, ops, deadline)
                try:
                    return await work(shards.members, what, layouts, deadline)
                except Stale:
                    shards.layouts.forget(names)

        return self._on_shards(consistently, deadline)

    async def _on_each(self, work: Callable[[ShardClient], Any], reach_by: float) -> list[Any]:
        async def on_all(shards: _Shards) -> list[Any]:
            return results_of(shards.members, await self.at_once(map(work, shards.members)))

        return await self._on_shards(on_all, reach_by)

    async def settle(self, deadline: float) -> None:
        await self._on_each(lambda member: member.settle(deadline), deadline)

    async def reach(self, deadline: float) -> None:
        await self._on_each(lambda member: member.reach(deadline), deadline)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        names = [plan.table for plan in plans]
        return await self._on_tables(names, len(plans), reads.read, plans, deadline)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        return await self._on_shards(lambda s: s.writes.write(plans, write_id, deadline), deadline)

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        read = [plan.queries.table] if isinstance(plan.queries, Plan) else []
        return await self._on_tables(
            [*read, plan.table], len(read), searches.search, plan, deadline
        )

    async def _refuse_models(self, deadline: float) -> Error:
        await self._find(deadline)  # The address may lead to whole tables by now.
        return InvalidRequest(WHY_NO_MODELS)

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        raise await self._refuse_models(deadline)

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        raise await self._refuse_models(deadline)

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        reach = reach_by or deadline

        async def run(shards: _Shards) -> Any:
            members, layouts, _ = shards
            if method == "GetTable":
                return tables.total(await layouts.infos(request.name, reach, deadline))
            if method == "CreateTable":
                return await self._changes.run(tables.create(members, layouts, request, deadline))
            if method == "DropTable":
                return await self._changes.run(tables.drop(members, layouts, request, deadline))
            if method == "Rollback":
                with contextlib.closing(await ShardedLoad.open(members, reach)) as draft:
                    step = pb.LoadRequest(rollback=request.release, force=request.force)
                    await draft.send(step, deadline)
                    checked(await draft.receive(deadline))
                    return _Versioned(await draft.commit(deadline))
            if method == "GetMetrics":
                raise InvalidRequest("each shard has metrics of its own; ask one by its address")
            if method not in ("GetStatus", "Snapshot"):
                raise InvalidRequest(WHY_NO_MODELS)
            calls = (member.call(method, request, deadline, reach) for member in members)
            replies = results_of(members, await self.at_once(calls))
            if method == "GetStatus":
                return tables.total_status(replies)
            return _Versioned(tuple(reply.version for reply in replies))

        return await self._on_shards(run, reach)

    async def settings_of(self, table: str, deadline: float, reach_by: float) -> Settings | None:
        """Those on the first shard that has it, since a load is how one that differs is mended."""
        parts = await self._on_shards(
            lambda s: s.layouts.parts(table, reach_by, deadline), reach_by
        )
        found = (part.settings for part in parts if isinstance(part, pb.TableInfo))
        return next(map(Settings.from_proto, found), None)

    async def shard_statuses(self, deadline: float) -> dict[str, pb.Status]:
        async def status(member: ShardClient) -> tuple[str, pb.Status]:
            reply = await member.call("GetStatus", pb.GetStatusRequest(), deadline)
            return member.address, reply

        return dict(await self._on_each(status, deadline))

    async def releases(self, deadline: float) -> list[Release]:
        async def listing(shards: _Shards) -> list[Release]:
            members, request = shards.members, pb.ListReleasesRequest()
            first = (await members[0].call("ListReleases", request, deadline)).releases
            await switching.settle(members, deadline, deadline)
            calls = (member.call("ListReleases", request, deadline) for member in members[1:])
            others = [
                reply.releases for reply in results_of(members[1:], await self.at_once(calls))
            ]
            return [release(each, _versions(at, first, others)) for at, each in enumerate(first)]

        return await self._on_shards(listing, deadline)

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        async def run(shards: _Shards) -> None:
            while True:
                try:
                    return await scans.scan(shards.members, request, into, reach_by, deadline)
                except Stale:
                    await shards.layouts.infos(request.table, reach_by, deadline)

        await self._on_shards(run, reach_by)

    async def load(self, reach_by: float) -> LoadCall:
        return await self._on_shards(lambda s: ShardedLoad.open(s.members, reach_by), reach_by)

    async def close(self) -> None:
        await self._changes.finish()
        await self._roster.close()


def _versions(
    at: int, first: Sequence[pb.Release], others: Sequence[Sequence[pb.Release]]
) -> Version:
    """Return each shard's version of one of shard 0's releases; 0 where a shard has lost it."""
    name = first[at].name
    # A name comes again if it was rolled back, and the others may have newer releases by now.
    older = sum(each.name == name for each in first[at + 1 :])
    found = ([e.version for e in reversed(other) if e.name == name][older:] for other in others)
    return first[at].version, *(versions[0] if versions else 0 for versions in found)
