"""This module copies the tables of the old shards into the new data directories.

To bound its memory, it reads one old shard at a time into spill files, and then builds and writes
one table of one new shard at a time.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hotrows import InvalidRequest, StorageError
from hotrows._common.shard_rules import AUTO_CLUSTER_PREFIX, MAX_SHARDS
from hotrows_server._cli.reshard.sources import manifest_of, ordered_shards
from hotrows_server._cli.reshard.spill import Spill, distribute_rows
from hotrows_server._cli.reshard.targets import (
    ReshardResult,
    earlier_result,
    fingerprint,
    new_directory,
    open_to_servers,
    require_unused,
    write_receipts,
)
from hotrows_server._cli.reshard.write_ids import NamedWriteIds
from hotrows_server._engine.opening import open_engine
from hotrows_server._native import check_name
from hotrows_server._store import Store
from hotrows_server._store.cancellation import NOT_CANCELLED
from hotrows_server._store.disk.data_files import write_idle_table, write_ids
from hotrows_server._store.disk.directory import RESHARD_SCRATCH, Directory, Lease
from hotrows_server._store.disk.manifest import Manifest, SavedTable
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.maintenance import StorageConfig
from hotrows_server._store.shard_identity import ShardIdentity

Log = Callable[[str], None]


@dataclasses.dataclass
class _MovedTable:
    """A `_MovedTable` is a table to copy, which is either live or kept for a rollback."""

    name: str
    live: bool
    saved: SavedTable
    spills: list[Spill]
    steps: set[int] = dataclasses.field(default_factory=set)


def _read(source: Directory, tables: list[_MovedTable], ids: NamedWriteIds) -> int:
    """Recover one old shard, distribute its rows to the spill files, and return its version."""
    engine = open_engine("cpu")
    store = Store(engine, StorageConfig(source), manifest_of(source).shard)
    with contextlib.closing(store):
        store.open()

        def move(table: _MovedTable, entry: TableEntry) -> None:
            copy = HostCopy(engine, entry, buffered=False)
            copy.fill()
            copy.list_keys()
            distribute_rows(copy, engine.shard, table.spills)
            table.steps.add(copy.steps)

        for table in tables:
            if table.live:
                move(table, store.entry(table.name))
            elif before := store.catalog.manifest.previous[table.name]:
                move(table, store.catalog.restore(table.name, before, NOT_CANCELLED))
        ids.add_shard(engine.save_write_ids(engine.version)[0])
        return int(engine.version)


def _write(
    lease: Lease,
    identity: ShardIdentity,
    tables: list[_MovedTable],
    ids: NamedWriteIds,
    base: Manifest,
) -> Manifest:
    """Write one new shard's files, and return its manifest without committing it."""
    engine = open_engine("cpu")
    engine.shard = identity.index, identity.count
    live, previous = {}, dict(base.previous)
    for table in tables:
        entry = table.spills[identity.index].build(engine, table.name, table.saved.settings)
        entry.table.set_steps(max(table.steps))
        file = write_idle_table(lease, engine, entry)
        saved = dataclasses.replace(table.saved, version=base.version, contents=file)
        if table.live:
            live[table.name] = saved
        else:
            previous[table.name] = saved
        del entry  # This frees the table before the next one is built.
    return Manifest(
        engine.epoch,
        base.version,
        live,
        snapshot_time=time.time(),
        write_ids=write_ids(lease, ids.saved()),
        releases=base.releases,
        previous=previous,
        replaced_tables=base.replaced_tables,
        shard=identity if identity.count > 1 else None,
    )


def _tables_to_move(base: Manifest, targets: list[Directory]) -> list[_MovedTable]:
    tables: list[_MovedTable] = []
    for live, listed in ((True, base.tables), (False, base.previous)):
        for name, saved in listed.items():
            if saved is None:
                continue
            # The stamp is new, so that a directory from before the reshard cannot pass for one of
            # the new ones.
            stamp = int.from_bytes(os.urandom(8), "little") | 1
            saved = dataclasses.replace(saved, stamp=stamp if len(targets) > 1 else 0)
            spills = [Spill(each.path / RESHARD_SCRATCH / str(len(tables))) for each in targets]
            tables.append(_MovedTable(name, live, saved, spills))
    return tables


def _check_arguments(sources: Sequence[str], targets: Sequence[str], cluster: str | None) -> None:
    if not 0 < len(targets) <= MAX_SHARDS:
        raise InvalidRequest(f"give --to from 1 to {MAX_SHARDS} times, not {len(targets)}")
    if cluster is not None:
        check_name(cluster, "cluster")
    seen: dict[str, str] = {}
    for path in (*sources, *targets):
        if (real := os.path.realpath(os.path.expanduser(path))) in seen:
            raise InvalidRequest(f"{seen[real]!a} and {path!a} are the same directory")
        for other, given in seen.items():
            if Path(real).is_relative_to(other) or Path(other).is_relative_to(real):
                raise InvalidRequest(f"one of {given!a} and {path!a} is inside the other")
        seen[real] = path


def _cluster_name(old: ShardIdentity | None, asked: str | None) -> str:
    kept = "" if old is None or old.cluster.startswith(AUTO_CLUSTER_PREFIX) else old.cluster
    return asked or kept or f"{AUTO_CLUSTER_PREFIX}{os.urandom(6).hex()}"


def _copy_all(
    sources: list[Directory], targets: list[Directory], cluster: str, log: Log
) -> ReshardResult:
    base, versions = manifest_of(sources[0]), []
    tables, ids = _tables_to_move(base, targets), NamedWriteIds()
    for source in sources:
        log(f"reading {source}")
        versions.append(_read(source, tables, ids))
    for table in tables:
        if len(table.steps) > 1:
            log(
                f"warning: the shards have taken from {min(table.steps):,} to {max(table.steps):,} "
                f"steps of table '{table.name}', as after a write that only some applied"
            )
    replaced = {name for source in sources for name in manifest_of(source).replaced_tables}
    base = dataclasses.replace(base, version=max(versions), replaced_tables=sorted(replaced))
    with contextlib.ExitStack() as leases:
        manifests = []
        for index, target in enumerate(targets):
            log(f"writing {target}")
            lease = leases.enter_context(Lease(target))
            identity = ShardIdentity(index, len(targets), cluster)
            manifests.append(_write(lease, identity, tables, ids, base))
        for target, manifest in zip(targets, manifests, strict=True):
            target.commit(manifest)
    rows = {each.name: [spill.count for spill in each.spills] for each in tables if each.live}
    return ReshardResult(cluster if len(targets) > 1 else None, rows)


def reshard(
    sources: Sequence[str], targets: Sequence[str], cluster: str | None, log: Log
) -> ReshardResult:
    """Copy the tables from the source directories, which are only read, to the targets."""
    _check_arguments(sources, targets, cluster)
    with contextlib.ExitStack() as stack:
        old = ordered_shards(
            [stack.enter_context(contextlib.closing(Directory(p, read_only=True))) for p in sources]
        )
        base = manifest_of(old[0])
        if len(old) == len(targets) == 1:
            raise InvalidRequest(f"{old[0]} holds whole tables already; give --to for each shard")
        if base.models:
            raise InvalidRequest(
                f"{old[0]} holds models ({', '.join(sorted(base.models))}), which shards "
                "cannot run; move them to a server of their own, and drop them here"
            )
        if any(base.previous_models.values()):
            log("warning: a rollback will not bring back the models that the last release replaced")
        digest = fingerprint(old, len(targets), cluster)
        try:
            if result := earlier_result(targets, digest):
                log("this reshard has finished before, so the new directories stay as they are")
            else:
                for path in targets:
                    require_unused(path)
                with contextlib.ExitStack() as opened:
                    new = [opened.enter_context(new_directory(path)) for path in targets]
                    result = _copy_all(old, new, _cluster_name(base.shard, cluster), log)
                    write_receipts(new, digest, result)
            open_to_servers(targets)
        except OSError as error:
            where = f"{error.filename!a}" if error.filename else "the new directories"
            raise StorageError(
                f"cannot write {where}: {error.strerror or error}; the old ones are as they were"
            ) from None
    return result
