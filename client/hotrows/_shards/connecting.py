"""This module chooses the transport for the addresses that `connect` was given."""

import functools
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from hotrows._common.arrays import to_host
from hotrows._common.errors import Error, InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.planning.plan import Plan
from hotrows._common.results import ReadResult, Version
from hotrows._common.shard_rules import MAX_SHARDS
from hotrows._shards.shard_client import NotSharded, write_predates_reshard
from hotrows._tls import TLS
from hotrows._transport import Transport
from hotrows._transport.endpoint import Endpoint, checked_endpoint
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.remote import Remote
from hotrows._wire.protocol import SHARDS_HEADER

if TYPE_CHECKING:
    from hotrows._shards.cluster import Cluster
    from hotrows._shards.writes import IncompleteWrites


_P = ParamSpec("_P")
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


def _routed(
    method_of: Callable[[Transport], Callable[_P, Awaitable[_T]]],
) -> Callable[Concatenate["OneAddress", _P], Coroutine[Any, Any, _T]]:
    """Return a method of `OneAddress` that calls a method of its current transport."""

    async def method(self: "OneAddress", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        while True:
            try:
                return await method_of(self._cluster or self._remote)(*args, **kwargs)
            except (_IsShard, NotSharded) as signal:
                self._change_transport(signal)

    return method


class OneAddress(Transport):
    """A `OneAddress` is the transport to an address that may lead to one server or to shards.

    It starts with a `Remote`. If a server's headers say that it is a shard, it treats the address
    as a DNS name for all the shards and changes to a `Cluster`. It changes back if a reshard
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

    def _change_transport(self, signal: Error) -> None:
        if isinstance(signal, NotSharded):
            self._cluster = None
        elif self._cluster is None:
            self._cluster = _cluster_of([self._endpoint], self._blocking, self._incomplete)

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]:
        # This is `_routed` written out, because each Python call adds to a small lookup's latency.
        while True:
            try:
                return await (self._cluster or self._connection).read(plans, deadline)
            except (_IsShard, NotSharded) as signal:
                self._change_transport(signal)

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> Version:
        while True:
            cluster = self._cluster
            # Servers after a reshard cannot deduplicate a write that was sent to those before it.
            sent_before = self._remote.unacknowledged if cluster else self._incomplete
            if write_id and sent_before.get(write_id):
                raise write_predates_reshard(write_id)
            try:
                return await (cluster or self._remote).write(plans, write_id, deadline)
            except (_IsShard, NotSharded) as signal:
                self._change_transport(signal)

    def describe(self) -> str:
        return (self._cluster or self._remote).describe()

    wait_for_lane = _routed(lambda to: to.wait_for_lane)
    reach = _routed(lambda to: to.reach)
    search = _routed(lambda to: to.search)
    compute = _routed(lambda to: to.compute)
    run_model = _routed(lambda to: to.run_model)
    call = _routed(lambda to: to.call)
    releases = _routed(lambda to: to.releases)
    settings_of = _routed(lambda to: to.settings_of)
    shard_statuses = _routed(lambda to: to.shard_statuses)
    scan = _routed(lambda to: to.scan)
    load = _routed(lambda to: to.load)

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
