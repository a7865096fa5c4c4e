"""Picks the transport for what `connect` was given."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from hotrows._common.errors import Error, InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.planning.plan import Plan
from hotrows._common.results import Release, Version
from hotrows._common.shard_rules import MAX_SHARDS
from hotrows._shards.shard_client import NotSharded, write_predates_reshard
from hotrows._tls import TLS
from hotrows._transport import Transport
from hotrows._transport.endpoint import Endpoint, checked_endpoint
from hotrows._transport.remote import Remote
from hotrows._wire.protocol import SHARDS_HEADER

if TYPE_CHECKING:
    from hotrows._shards.cluster import Cluster
    from hotrows._shards.writes import IncompleteWrites


class _IsShard(Error):
    pass


def _cluster_of(
    endpoints: list[Endpoint], blocking: bool, incomplete: "IncompleteWrites"
) -> "Cluster":
    from hotrows._shards.cluster import Cluster  # Here, so that `import hotrows` is quick.

    return Cluster(endpoints, blocking, incomplete)


def _either_way(method: Callable[..., Awaitable[Any]]) -> Any:
    async def call(self: "OneAddress", *args: Any) -> Any:
        while True:
            try:
                if self._cluster is None:
                    return await method(self, *args)
                return await getattr(self._cluster, method.__name__)(*args)
            except (_IsShard, NotSharded) as news:
                self._turn_to(news)

    return call


class OneAddress(Remote):
    """That of a server with whole tables or, as its first answer may show, a name for shards."""

    def __init__(self, endpoint: Endpoint, blocking: bool) -> None:
        super().__init__(endpoint, blocking)
        self._cluster: Cluster | None = None
        self._incomplete: IncompleteWrites = {}

    read = _either_way(Remote.read)
    search = _either_way(Remote.search)
    compute = _either_way(Remote.compute)
    run_model = _either_way(Remote.run_model)
    call = _either_way(Remote.call)
    shard_statuses = _either_way(Remote.shard_statuses)
    settings_of = _either_way(Remote.settings_of)
    scan = _either_way(Remote.scan)
    load = _either_way(Remote.load)
    reach = _either_way(Remote.reach)
    settle = _either_way(Remote.settle)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        while True:
            cluster = self._cluster
            # Neither side of a reshard knows the ids of the other's writes.
            if write_id and (
                self._unacknowledged.get(write_id) if cluster else write_id in self._incomplete
            ):
                raise write_predates_reshard(write_id)
            try:
                if cluster is None:
                    return await super().write(plans, write_id, deadline)
                return await cluster.write(plans, write_id, deadline)
            except (_IsShard, NotSharded) as news:
                self._turn_to(news)

    async def releases(self, deadline: float) -> list[Release]:
        await self.reach(deadline)  # To learn which it is.
        if self._cluster is None:
            return await super().releases(deadline)
        return await self._cluster.releases(deadline)

    def _turn_to(self, news: Error) -> None:
        if isinstance(news, NotSharded):
            self._cluster = None
        elif self._cluster is None:
            self._cluster = _cluster_of([self._endpoint], self._blocking, self._incomplete)

    def describe(self) -> str:
        return super().describe() if self._cluster is None else self._cluster.describe()

    def _accept(self, headers: dict[str, Any]) -> None:
        if int(headers.get(SHARDS_HEADER, 1)) > 1:
            raise _IsShard(f"{self} has become a cluster of shards")

    async def close(self) -> None:
        await super().close()
        if self._cluster is not None:
            await self._cluster.close()


def listed_in(text: str) -> list[str]:
    # gRPC has lists of its own, which give several ways to one server.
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
