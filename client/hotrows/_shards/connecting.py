"""This module chooses the transport for the addresses that `connect` was given."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from hotrows._common.arrays import Array, to_host
from hotrows._common.chunks import ScanConsumer
from hotrows._common.errors import Error, InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.planning.compute import Input
from hotrows._common.planning.plan import Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.results import ReadResult, Release, Version
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import MAX_SHARDS
from hotrows._shards.shard_client import NotSharded, write_predates_reshard
from hotrows._tls import TLS
from hotrows._transport import LoadCall, Transport
from hotrows._transport.connection import ConnectionPolicy
from hotrows._transport.endpoint import Endpoint, checked_endpoint
from hotrows._transport.remote import Remote
from hotrows._wire.protocol import SHARDS_HEADER
from hotrows.v1 import hotrows_pb2 as pb

if TYPE_CHECKING:
    from hotrows._shards.cluster import Cluster
    from hotrows._shards.writes import IncompleteWrites


_T = TypeVar("_T")


class _IsShard(Error):
    """An `_IsShard` signals that the server at a single address is a shard."""


def _cluster_of(
    endpoints: list[Endpoint], blocking: bool, incomplete: "IncompleteWrites"
) -> "Cluster":
    from hotrows._shards.cluster import Cluster  # A late import keeps `import hotrows` fast.

    return Cluster(endpoints, blocking, incomplete)


def _reject_shards(address: str, headers: dict[str, Any]) -> None:
    if int(headers.get(SHARDS_HEADER, 1)) > 1:
        raise _IsShard(f"{address} has become a cluster of shards")


class OneAddress(Transport):
    """A `OneAddress` is the transport to an address that may lead to one server or to shards.

    It starts with a `Remote`. If a server's headers say that it is a shard, it treats the address
    as a DNS name for all the shards and switches to a `Cluster`. It switches back if a reshard
    leaves one server. The call that discovers a change is repeated on the new transport.
    """

    to_array = staticmethod(to_host)

    def __init__(self, endpoint: Endpoint, blocking: bool) -> None:
        self._endpoint, self._blocking = endpoint, blocking
        policy = ConnectionPolicy(accept=functools.partial(_reject_shards, endpoint.address))
        self._remote = Remote(endpoint, blocking, policy)
        self._connection, self.waiter = self._remote.connection, self._remote.waiter
        self._cluster: Cluster | None = None
        self._incomplete: IncompleteWrites = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAddress, (self._endpoint, self._blocking)

    def __str__(self) -> str:
        return self._endpoint.address

    def _switch(self, signal: Error) -> None:
        if isinstance(signal, NotSharded):
            self._cluster = None
        elif self._cluster is None:
            self._cluster = _cluster_of([self._endpoint], self._blocking, self._incomplete)

    async def _route(self, call: Callable[[Transport], Awaitable[_T]]) -> _T:
        while True:
            try:
                return await call(self._cluster or self._remote)
            except (_IsShard, NotSharded) as signal:
                self._switch(signal)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        # This is `_route` written out, because each Python call adds to a small lookup's latency.
        while True:
            try:
                return await (self._cluster or self._connection).read(plans, deadline)
            except (_IsShard, NotSharded) as signal:
                self._switch(signal)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        while True:
            cluster = self._cluster
            # Servers after a reshard cannot deduplicate a write that was sent to those before it.
            if write_id and (
                self._remote.unacknowledged.get(write_id)
                if cluster
                else write_id in self._incomplete
            ):
                raise write_predates_reshard(write_id)
            try:
                return await (cluster or self._remote).write(plans, write_id, deadline)
            except (_IsShard, NotSharded) as signal:
                self._switch(signal)

    def describe(self) -> str:
        return (self._cluster or self._remote).describe()

    async def wait_for_lane(self, deadline: float) -> None:
        await self._route(lambda to: to.wait_for_lane(deadline))

    async def reach(self, deadline: float) -> None:
        await self._route(lambda to: to.reach(deadline))

    async def search(self, plan: SearchPlan, deadline: float) -> SearchResult:
        return await self._route(lambda to: to.search(plan, deadline))

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]:
        return await self._route(lambda to: to.compute(operator, inputs, deadline))

    async def run_model(
        self, name: str, inputs: dict[str, Input], deadline: float
    ) -> tuple[dict[str, Array], int]:
        return await self._route(lambda to: to.run_model(name, inputs, deadline))

    async def call(
        self, method: str, request: Any, deadline: float, reach_by: float | None = None
    ) -> Any:
        return await self._route(lambda to: to.call(method, request, deadline, reach_by))

    async def releases(self, deadline: float) -> list[Release]:
        return await self._route(lambda to: to.releases(deadline))

    async def settings_of(self, table: str, deadline: float, reach_by: float) -> Settings | None:
        return await self._route(lambda to: to.settings_of(table, deadline, reach_by))

    async def shard_statuses(self, deadline: float) -> dict[str, pb.Status]:
        return await self._route(lambda to: to.shard_statuses(deadline))

    async def scan(
        self, request: pb.ScanRequest, into: ScanConsumer, reach_by: float, deadline: float
    ) -> None:
        await self._route(lambda to: to.scan(request, into, reach_by, deadline))

    async def load(self, reach_by: float) -> LoadCall:
        return await self._route(lambda to: to.load(reach_by))

    async def close(self) -> None:
        await self._remote.close()
        if self._cluster is not None:
            await self._cluster.close()


def listed_in(text: str) -> list[str]:
    """Split a comma-separated list of addresses."""
    # These forms may hold gRPC's own kind of list, which gives several routes to one server.
    if text.startswith(("ipv4:", "ipv6:", "unix:", "unix-abstract:")):
        return [text]
    return [each.strip() for each in text.split(",")]


def transport_to(
    address: str | Sequence[str],
    token: str | None,
    tls: TLS | bool | None,
    lanes: bool,
    blocking: bool,
) -> Transport:
    addresses: list[Any] = list(address) if isinstance(address, list | tuple) else [address]
    if not 0 < len(addresses) <= MAX_SHARDS:
        raise InvalidRequest(f"give from 1 to {MAX_SHARDS} addresses, not {len(addresses)}")
    first = checked_endpoint(addresses[0], token, tls, lanes)
    if len(addresses) == 1:
        if len(listed_in(first.address)) > 1:
            raise InvalidRequest(f"give the addresses of shards as a list, not as {brief(address)}")
        return OneAddress(first, blocking)
    endpoints: list[Endpoint] = [first, *map(first.at, addresses[1:])]
    for each in addresses:
        if addresses.count(each) > 1:
            raise InvalidRequest(f"the address {brief(each)} is in the list twice")
    return _cluster_of(endpoints, blocking, {})
