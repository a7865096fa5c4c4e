"""This module does a shard's part in the loads, releases and rollbacks of its whole cluster.

The protocol is a two-phase commit that shard 0 decides. The other shards first stage the switch on
disk. Shard 0 then commits it, and only after that gives out the switch's ticket. The others commit
when they are shown the ticket.

Shard 0 commits only while the draft's call is open. So a switch that is neither committed nor open
on shard 0 will never be committed, and the other shards can drop it.
"""

import contextlib
import dataclasses
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from hotrows import Conflict, InvalidRequest, Overloaded, Unavailable
from hotrows._common.shard_rules import switch_id
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._native import check_name
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import MAX_STAGED, Change, LoadedTable
from hotrows_server._store.disk.manifest import DataFile, StagedSwitch
from hotrows_server._store.releases import ReleaseManager, Restored

_log = logging.getLogger("hotrows")


class ShardSwitches:
    """A `ShardSwitches` tracks the cluster's switches that are open or staged on this shard."""

    def __init__(self, catalog: Catalog, releases: ReleaseManager) -> None:
        self._catalog, self._releases = catalog, releases
        self._lock = threading.Lock()  # This is taken before the catalog's lock.
        self._open: set[int] = set()
        # These hold the tables of staged switches, by switch id. After a restart, the tables are
        # read from their files instead.
        self._tables: dict[int, Mapping[str, LoadedTable]] = {}
        self._restored: dict[int, Restored] = {}
        self.outcomes = Counter(switched=0, dropped=0)

    def nbytes(self) -> int:
        held = [each for tables in self._tables.copy().values() for each in tables.values()]
        held += (each for tables in self._restored.copy().values() for _, each in tables.values())
        return sum(entry.nbytes() for entry, _ in held)

    def describe(self) -> pb.Shard:
        catalog = self._catalog
        # Read the open switches before the manifest. A switch leaves this set only after it has
        # reached the manifest, so it cannot be missed in both.
        open_here = self._open.copy()
        manifest, engine = catalog.manifest, catalog.engine
        reply = pb.Shard(count=1, epoch=engine.epoch, max_message_bytes=engine.max_message_bytes)
        if (identity := manifest.shard) is None:
            return reply
        if catalog.directory is not None and catalog.directory.sync_failed:
            raise Unavailable("it cannot sync its data directory, so cannot say what it holds")
        reply.index, reply.count, reply.cluster = identity.index, identity.count, identity.cluster
        reply.staged.extend(open_here if identity.index == 0 else map(int, manifest.staged))
        for ticket, version in manifest.switched:
            reply.switched.add(ticket=bytes.fromhex(ticket), version=version)
        return reply

    def name_cluster(self, name: str) -> None:
        check_name(name, "cluster")
        with self._catalog.lock:
            if (identity := self._catalog.manifest.shard) is None:
                raise InvalidRequest("this server is no shard, and so is in no cluster")
            if identity.cluster not in ("", name):
                raise Conflict(f"this shard is in cluster '{identity.cluster}' already")
            self._catalog.apply(Change(shard=dataclasses.replace(identity, cluster=name)))

    def open(self, number: int) -> None:
        if not number or number in self._open or str(number) in self._catalog.manifest.staged:
            raise InvalidRequest("each switch needs an id of its own, other than 0")
        self._open.add(number)

    def close(self, number: int) -> None:
        self._open.discard(number)

    def stage(
        self,
        number: int,
        release: str | None,
        rollback: str | None,
        tables: Mapping[str, LoadedTable],
        cancellation: Cancellation,
        *,
        force: bool,
    ) -> None:
        """Record a switch in the manifest, and keep its tables ready, without switching them in."""
        catalog = self._catalog
        saved = {name: loaded.saved_at(0) for name, loaded in tables.items()}
        restored: Restored = {}
        if rollback is not None:
            restored = self._releases.prepare_rollback(rollback, force, cancellation)
        with self._lock, catalog.lock:
            if len(catalog.manifest.staged) >= MAX_STAGED:
                raise Overloaded(f"{MAX_STAGED} switches are staged, the limit; try again later")
            catalog.apply(Change(staged={str(number): StagedSwitch(release, rollback, saved)}))
            self._tables[number], self._restored[number] = dict(tables), restored

    @contextlib.contextmanager
    def deciding(self, number: int, ticket: bytes) -> Iterator[None]:
        """Guard shard 0's commit of a switch. The body must apply a `Change` with this ticket."""
        if switch_id(ticket) != number:
            raise InvalidRequest("the ticket is not the one that the switch's id was made from")
        with self._lock:
            yield
            self.outcomes["switched"] += 1

    def finish(self, tickets: Iterable[bytes]) -> None:
        """Commit the staged switches that shard 0 has given out these tickets for."""
        with self._lock:
            for ticket in tickets:
                number = switch_id(ticket)
                if staged := self._catalog.manifest.staged.get(str(number)):
                    self._commit_staged(number, ticket, staged)
                    self._free_tables(number)
                    self.outcomes["switched"] += 1

    def drop(self, numbers: Iterable[int]) -> None:
        """Remove staged switches that shard 0 will never commit."""
        catalog = self._catalog
        with self._lock, catalog.lock:
            if not (abandoned := catalog.manifest.staged.keys() & map(str, numbers)):
                return
            catalog.apply(Change(staged=dict.fromkeys(abandoned)))
            for number in abandoned:
                self._free_tables(int(number))
            self.outcomes["dropped"] += len(abandoned)
        _log.info("dropped %d staged switches that shard 0 did not make", len(abandoned))

    def _free_tables(self, number: int) -> None:
        self._tables.pop(number, None)
        self._restored.pop(number, None)

    def _commit_staged(self, number: int, ticket: bytes, staged: StagedSwitch) -> None:
        catalog, releases = self._catalog, self._releases
        # Shard 0 has made the switch, so it must be finished even if this caller leaves.
        cancellation = catalog.until_stopping
        tables = self._tables.get(number) or {
            name: LoadedTable(catalog.restore(name, saved, cancellation), saved.contents)
            for name, saved in staged.tables.items()
            if isinstance(saved.contents, DataFile)
        }
        load = Change(tables, new_version=True, ticket=ticket)
        if staged.rollback is not None:
            # This is forced, because it was checked when it was staged and shard 0 has made it.
            releases.roll_back(
                staged.rollback, True, cancellation, ticket, self._restored.get(number)
            )
        elif staged.release is not None:
            releases.publish(staged.release, load, cancellation)
        else:
            catalog.apply(load)
