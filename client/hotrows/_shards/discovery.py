"""Finds a cluster's shards, and finds them again when they move."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Sequence

from hotrows._common.errors import Denied, Error, InvalidRequest, Reason, Timeout, Unavailable
from hotrows._shards import probing
from hotrows._shards.probing import Found
from hotrows._shards.shard_client import NoShards, ShardClient
from hotrows._transport.endpoint import Endpoint
from hotrows._transport.grpc import forks
from hotrows._transport.waiting import Waiting

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_SEEK_EVERY = 0.5  # Seconds, while a shard is away.


class ShardDiscovery(Waiting):
    def __init__(self, endpoints: Sequence[Endpoint], blocking: bool) -> None:
        """One endpoint is a name for all the shards."""
        self._endpoints, self._blocking = endpoints, blocking
        self.members: list[ShardClient] = []
        self._cluster = ""
        self._surveying: dict[int, object] = {}  # By process.
        self._seek_at = 0.0
        self._trouble: Error | None = None
        self._closed = False

    def __str__(self) -> str:
        return ",".join(sorted(endpoint.address for endpoint in self._endpoints))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Yield whether no other survey is running. No lock suits threads, loops and forks."""
        pid, token = forks.pid, object()
        mine = self._surveying.setdefault(pid, token) is token
        try:
            yield mine
        finally:
            if mine:
                del self._surveying[pid]

    async def find(self, deadline: float) -> list[ShardClient]:
        pause = _FIRST_PAUSE
        while not self.members:
            if self._closed:
                raise Unavailable("this client is closed; connect again")
            if time.monotonic() >= deadline:
                raise self._gave_up()
            with self._turn() as mine:
                if mine and not self.members:
                    await self._survey(deadline)
            if not self.members:
                await self.sleep(max(0.0, min(pause, deadline - time.monotonic())))
                pause = min(2 * pause, _LONGEST_PAUSE) if mine else pause
        return self.members

    def _gave_up(self) -> Error:
        if self._trouble is None:
            return Timeout(f"{self} did not answer in time, and nothing changed")
        if isinstance(self._trouble, Unavailable):
            return self._trouble._with()
        return Unavailable(str(self._trouble))

    async def _ask_all(self, deadline: float) -> tuple[list[Found], list[Error], bool]:
        """Return the answers, the failures, and whether DNS gave the addresses."""
        resolved = None
        if len(self._endpoints) == 1:
            try:
                resolved = await self.offload(probing.behind, self._endpoints[0])
            except Unavailable as error:
                return [], [error], True
        endpoints = resolved or self._endpoints
        answers = await self.at_once(probing.ask(e, self._blocking, deadline) for e in endpoints)
        failures = [each for each in answers if isinstance(each, Error)]
        return [each for each in answers if isinstance(each, Found)], failures, bool(resolved)

    def _whole_set(self, found: list[Found], failures: list[Error], by_dns: bool) -> list[Found]:
        """Raises Unavailable if waiting may help."""
        for failure in failures:
            if not isinstance(failure, Unavailable | Timeout):
                raise failure
        away = "; ".join(map(str, failures[:3]))
        if not found:
            raise Unavailable(away)
        try:
            shards = probing.whole_set(found, str(self))
        except InvalidRequest as error:
            if error.reason != Reason.SHARDS_MISSING or not (failures or by_dns):
                raise
            # DNS lists pods as they come, and may go on listing one that has gone.
            if failures:
                raise Unavailable(f"{error._problem}: {away}", reason=error.reason) from None
            raise Unavailable(str(error), reason=error.reason) from None
        if by_dns or len(self._endpoints) == 1:
            return shards
        if failures:
            raise Unavailable(away)
        if len(shards) < len(found):
            raise InvalidRequest(f"two of the addresses {self} lead to the same server")
        return shards

    async def _survey(self, deadline: float) -> None:
        try:
            shards = self._whole_set(*await self._ask_all(deadline))
            if len(shards) == 1:
                raise NoShards(f"{self} is now a server with whole tables; try again")
            cluster = await self._name(shards, deadline)
        except (Unavailable, Timeout) as error:
            # A survey that the deadline cut short knows less than the one before.
            if self._trouble is None or time.monotonic() < deadline:
                self._trouble = error
            return
        roster = weakref.proxy(self)  # So that a client that is dropped closes at once.

        async def seek(member: ShardClient, deadline: float) -> None:
            await roster._seek(member, deadline)

        if not self._closed:
            self._cluster, self._trouble = cluster, None
            self.members = [ShardClient(e, self._blocking, shard, seek) for e, shard in shards]

    async def _name(self, shards: list[Found], deadline: float) -> str:
        if not (blank := [each.endpoint for each in shards if not each.shard.cluster]):
            return shards[0].shard.cluster
        name = probing.automatic_name(shards)
        answers = await self.at_once(probing.ask(e, self._blocking, deadline, name) for e in blank)
        for answer in answers:
            # With the read token it is left to the first client that can write.
            if isinstance(answer, Error) and not isinstance(answer, Denied):
                raise answer
        return name

    async def _seek(self, lost: ShardClient, deadline: float) -> None:
        # gRPC follows a listed address by itself.
        could_move = len(self._endpoints) == 1 or lost.stranger is not None
        if not could_move or time.monotonic() < self._seek_at:
            return
        with self._turn() as mine:
            if mine:
                try:
                    await self._relocate(deadline)
                finally:
                    self._seek_at = time.monotonic() + _SEEK_EVERY

    async def _relocate(self, deadline: float) -> None:
        members = self.members
        found, failures, by_dns = await self._ask_all(deadline)
        ours = [
            e for e in found if (e.shard.cluster, e.shard.count) == (self._cluster, len(members))
        ]
        for member in members:
            claims = [each for each in ours if each.shard.index == member.index]
            if len({each.shard.epoch for each in claims}) == 1:
                here = (each for each in claims if each.endpoint.address == member.address)
                await member.move(*next(here, claims[0]))
            for each in found:
                if member.stranger and each.endpoint.address == member.address:
                    member.stranger = f"the server there is {probing.place_of(each.shard)}"
                    if not each.shard.cluster:
                        member.stranger += f"; if it is to take its place, {probing.NAME_THEM}"
        if not ours:
            with contextlib.suppress(Error):
                self._whole_set(found, failures, by_dns)
                self._retire()

    def _retire(self) -> None:
        """Their connections close once the calls that still use them have let go."""
        members, self.members = self.members, []
        for member in members:
            member.retired = True

    async def close(self) -> None:
        self._closed = True
        await self.at_once(member.close() for member in self.members)
