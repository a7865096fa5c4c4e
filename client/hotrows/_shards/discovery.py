"""This module finds the shards of a cluster, and finds them again when they move."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Sequence

from hotrows._common.errors import Denied, Error, InvalidRequest, Reason, Timeout, Unavailable
from hotrows._shards import probing
from hotrows._shards.probing import Probe
from hotrows._shards.shard_client import NotSharded, ShardClient
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.waiting import Waiter

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_RELOCATE_EVERY = 0.5  # Seconds between probes while a shard is unavailable.


class ShardDiscovery:
    """A `ShardDiscovery` probes a cluster's addresses and keeps a client for each shard."""

    def __init__(self, endpoints: Sequence[Endpoint], blocking: bool) -> None:
        """Take the address of each shard, or one DNS name that resolves to all of them."""
        self._endpoints, self._blocking = endpoints, blocking
        self._waiter = Waiter(blocking)
        self.clients: list[ShardClient] = []
        self._cluster = ""
        # The token of the caller that is probing, by process.
        self._probing: dict[int, object] = {}
        self._relocate_at = 0.0
        self._last_error: Error | None = None
        self._closed = False

    def __str__(self) -> str:
        return ",".join(sorted(endpoint.address for endpoint in self._endpoints))

    @contextlib.contextmanager
    def _try_lock(self) -> Iterator[bool]:
        """Yield whether the caller may probe, which only one caller in a process does at a time.

        No ordinary lock works across threads, event loops and forks.
        """
        pid, token = forks.pid, object()
        acquired = self._probing.setdefault(pid, token) is token
        try:
            yield acquired
        finally:
            if acquired:
                del self._probing[pid]

    async def find(self, deadline: float) -> list[ShardClient]:
        pause = _FIRST_PAUSE
        while not self.clients:
            if self._closed:
                raise Unavailable("this client is closed; connect again")
            if time.monotonic() >= deadline:
                raise self._gave_up()
            with self._try_lock() as acquired:
                if acquired and not self.clients:
                    await self._discover(deadline)
            if not self.clients:
                await self._waiter.sleep(max(0.0, min(pause, deadline - time.monotonic())))
                pause = min(2 * pause, _LONGEST_PAUSE) if acquired else pause
        return self.clients

    def _gave_up(self) -> Error:
        if self._last_error is None:
            return Timeout(f"{self} did not answer in time, and nothing changed")
        if isinstance(self._last_error, Unavailable):
            return self._last_error._with()
        return Unavailable(str(self._last_error))

    async def _probe_all(self, deadline: float) -> tuple[list[Probe], list[Error], bool]:
        """Return the answers, the failures, and whether DNS gave the addresses."""
        resolved = None
        if len(self._endpoints) == 1:
            try:
                resolved = await self._waiter.offload(probing.resolve_endpoints, self._endpoints[0])
            except Unavailable as error:
                return [], [error], True
        endpoints = resolved or self._endpoints
        answers = await self._waiter.gather(
            probing.probe(e, self._blocking, deadline) for e in endpoints
        )
        failures = [each for each in answers if isinstance(each, Error)]
        return [each for each in answers if isinstance(each, Probe)], failures, bool(resolved)

    def _all_shards(self, found: list[Probe], failures: list[Error], by_dns: bool) -> list[Probe]:
        """Return all the shards in order. Raise Unavailable if a later try may succeed."""
        for failure in failures:
            if not isinstance(failure, Unavailable | Timeout):
                raise failure
        causes = "; ".join(map(str, failures[:3]))
        if not found:
            raise Unavailable(causes)
        try:
            shards = probing.complete_cluster(found, str(self))
        except InvalidRequest as error:
            if error.reason != Reason.SHARDS_MISSING or not (failures or by_dns):
                raise
            # DNS adds pods as they start, and may still list a pod that has gone.
            if failures:
                raise Unavailable(f"{error._problem}: {causes}", reason=error.reason) from None
            raise Unavailable(str(error), reason=error.reason) from None
        if by_dns or len(self._endpoints) == 1:
            return shards
        if failures:
            raise Unavailable(causes)
        if len(shards) < len(found):
            raise InvalidRequest(f"two of the addresses {self} lead to the same server")
        return shards

    async def _discover(self, deadline: float) -> None:
        try:
            shards = self._all_shards(*await self._probe_all(deadline))
            if len(shards) == 1:
                raise NotSharded(f"{self} is now a server with whole tables; try again")
            cluster = await self._name_cluster(shards, deadline)
        except (Unavailable, Timeout) as error:
            # If the deadline cut this round short, the previous round's error says more.
            if self._last_error is None or time.monotonic() < deadline:
                self._last_error = error
            return
        # A weak reference avoids a cycle, so that a dropped client closes at once.
        discovery = weakref.proxy(self)

        async def relocate(wrong_server: bool, deadline: float) -> None:
            await discovery._relocate_if_due(wrong_server, deadline)

        def suspect_all(began: float) -> None:
            # Whatever silenced one shard's connections has probably silenced the others' too.
            with contextlib.suppress(ReferenceError):
                for client in discovery.clients:
                    client.connection.suspect(began)

        if not self._closed:
            self._cluster, self._last_error = cluster, None
            self.clients = [
                ShardClient(e, self._blocking, shard, relocate, suspect_all) for e, shard in shards
            ]

    async def _name_cluster(self, shards: list[Probe], deadline: float) -> str:
        """Return the cluster's name, after giving it to the shards that have none."""
        if not (unnamed := [each.endpoint for each in shards if not each.shard.cluster]):
            return shards[0].shard.cluster
        name = probing.automatic_name(shards)
        answers = await self._waiter.gather(
            probing.probe(e, self._blocking, deadline, name) for e in unnamed
        )
        for answer in answers:
            # A client with the read token leaves the naming to the first client that can write.
            if isinstance(answer, Error) and not isinstance(answer, Denied):
                raise answer
        return name

    async def _relocate_if_due(self, wrong_server: bool, deadline: float) -> None:
        # gRPC itself reconnects to an address that was given in a list.
        could_move = len(self._endpoints) == 1 or wrong_server
        if not could_move or time.monotonic() < self._relocate_at:
            return
        with self._try_lock() as acquired:
            if acquired:
                try:
                    await self._relocate(deadline)
                finally:
                    self._relocate_at = time.monotonic() + _RELOCATE_EVERY

    async def _relocate(self, deadline: float) -> None:
        """Probe the addresses again, and reconnect to the shards that have moved.

        If a different cluster answers instead, retire all the shard clients.
        """
        clients = self.clients
        found, failures, by_dns = await self._probe_all(deadline)
        ours = [
            e for e in found if (e.shard.cluster, e.shard.count) == (self._cluster, len(clients))
        ]
        for client in clients:
            claims = [each for each in ours if each.shard.index == client.index]
            if len({each.shard.epoch for each in claims}) == 1:
                here = (each for each in claims if each.endpoint.address == client.address)
                await client.move(*next(here, claims[0]))
            for each in found:
                if client.tracker.mismatch and each.endpoint.address == client.address:
                    why = f"the server there is {probing.describe_identity(each.shard)}"
                    if not each.shard.cluster:
                        why += f"; if it is to take its place, {probing.NAMING_ADVICE}"
                    client.tracker.mismatch = why
        if not ours:
            with contextlib.suppress(Error):
                self._all_shards(found, failures, by_dns)
                self._retire()

    def _retire(self) -> None:
        """Drop the shard clients. Each connection closes when the last call releases it."""
        clients, self.clients = self.clients, []
        for client in clients:
            client.tracker.retired = True

    async def close(self) -> None:
        self._closed = True
        await self._waiter.gather(client.remote.close() for client in self.clients)
