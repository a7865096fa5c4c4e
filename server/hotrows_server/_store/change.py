"""This module describes a change to the catalog, and computes the manifest that results from it.

Everything that alters the manifest is a `Change`: creating, loading or dropping a table or a
model, a release, a rollback, a snapshot, and the steps of a shard's switch. Writes are not changes,
since they go to the log. `Catalog.apply` makes a change durable and visible.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from hotrows._common.shard_rules import switch_id
from hotrows_server._models import Model
from hotrows_server._store.disk import manifest as stored
from hotrows_server._store.disk.manifest import DataFile, Manifest, SavedModel, SavedTable
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.shard_identity import ShardIdentity

_T = TypeVar("_T")

MAX_STAGED = 64
# This is enough, since a shard cannot be further behind than the switches that it has staged.
_MAX_TICKETS = 2 * MAX_STAGED
_MAX_RELEASES = 1000


class LoadedTable(NamedTuple):
    """A `LoadedTable` is a table that is ready to be switched in."""

    entry: TableEntry
    file: DataFile | None  # None if the table is newly created, or if there is no data directory.

    def saved_at(self, version: int) -> SavedTable:
        return SavedTable.of(self.entry, version, self.file)


class LoadedModel(NamedTuple):
    """A `LoadedModel` is a model that is ready to be switched in, with its ONNX bytes."""

    model: Model
    onnx: bytes
    saved: SavedModel


class NewRelease(NamedTuple):
    """A `NewRelease` names a release, and lists what a rollback of it would restore."""

    name: str
    previous: Mapping[str, SavedTable | None]
    previous_models: Mapping[str, SavedModel | None]


class NewSnapshot(NamedTuple):
    """A `NewSnapshot` lists the files that a snapshot has written."""

    tables: Mapping[str, SavedTable]
    write_ids: DataFile
    forgotten_age: float | None
    forgotten_named_age: float | None


def updated(
    old: Mapping[str, _T], changes: Mapping[str, Any], convert: Callable[[Any], _T]
) -> Mapping[str, _T]:
    """Return `old` with the converted values of `changes`. A None removes its name."""
    if not changes:
        return old
    new = dict(old)
    for name, each in changes.items():
        if each is None:
            new.pop(name, None)
        else:
            new[name] = convert(each)
    return new


def _replaced(
    known: Iterable[str], released: Collection[str], changes: Mapping[str, object]
) -> list[str]:
    """Return `known`, plus the `released` names that `changes` give to new tables or models."""
    return sorted({*known, *(name for name, new in changes.items() if new and name in released)})


def _after_drops(previous: Mapping[str, _T], changes: Mapping[str, object]) -> Mapping[str, _T]:
    """Return `previous` without the names that the newest release added and `changes` drop.

    Otherwise a rollback would drop a later table or model that merely has the same name.
    """
    dropped = [name for name, new in changes.items() if not new and not previous.get(name, True)]
    return updated(previous, dict.fromkeys(dropped), lambda saved: saved)


@dataclass(frozen=True)
class Change:
    """A `Change` says what changes in one commit of the manifest. The default is nothing."""

    # These tables and models are switched in at one moment. A None drops the one of that name.
    tables: Mapping[str, LoadedTable | None] = field(default_factory=dict)
    models: Mapping[str, LoadedModel | None] = field(default_factory=dict)
    new_version: bool = False  # Loads, releases and rollbacks take a version of their own.
    version: int = 0  # When the change takes effect. For a switch, `Catalog.apply` sets this.
    release: NewRelease | None = None
    rollback: bool = False  # Whether the switch undoes the newest release.
    snapshot: NewSnapshot | None = None
    # These live models have new files, which replace files that were lost.
    resaved_models: Mapping[str, SavedModel] = field(default_factory=dict)
    logs: tuple[DataFile, ...] | None = None  # The whole new list of logs.
    # The rest are for shards. `staged` is keyed by switch id, and a None removes that switch.
    shard: ShardIdentity | None = None
    staged: Mapping[str, stored.StagedSwitch | None] = field(default_factory=dict)
    ticket: bytes | None = None  # The ticket of the cluster's switch that this change commits.

    @property
    def is_switch(self) -> bool:
        """Whether the engine's tables, models or version change along with the manifest."""
        return bool(self.tables or self.models or self.new_version)

    @property
    def table_names(self) -> list[str]:
        """The tables whose entries in the manifest this changes."""
        return [*self.tables, *(self.snapshot.tables if self.snapshot else ())]

    def applied_to(self, old: Manifest) -> Manifest:
        """Return the manifest that results from this change."""
        version, tables, models, staged = self.version, self.tables, self.models, self.staged
        new = replace(old, models={**old.models, **self.resaved_models})
        if self.is_switch:
            new = replace(
                new,
                version=version,
                tables=updated(new.tables, tables, lambda loaded: loaded.saved_at(version)),
                models=updated(new.models, models, lambda loaded: loaded.saved),
                previous=_after_drops(old.previous, tables),
                previous_models=_after_drops(old.previous_models, models),
                replaced_tables=_replaced(old.replaced_tables, old.previous, tables),
                replaced_models=_replaced(old.replaced_models, old.previous_models, models),
            )
        if self.release is not None:
            name, old_tables, old_models = self.release
            added = stored.Release(name, version, time.time(), sorted(tables), 0, sorted(models))
            releases = (added, *old.releases)[:_MAX_RELEASES]
            new = replace(new, releases=releases, previous=old_tables, previous_models=old_models)
        elif self.rollback:
            releases = replace(old.releases[0], rolled_back_at=version), *old.releases[1:]
            new = replace(new, releases=releases, previous={}, previous_models={})
        if self.release is not None or self.rollback:
            new = replace(new, replaced_tables=(), replaced_models=())
        if (snapshot := self.snapshot) is not None:
            new = replace(
                new,
                version=max(version, old.version),
                tables={**new.tables, **snapshot.tables},
                snapshot_time=time.time(),
                write_ids=snapshot.write_ids,
                forgotten_age=snapshot.forgotten_age,
                forgotten_named_age=snapshot.forgotten_named_age,
            )
        if self.ticket is not None:
            staged = {**staged, str(switch_id(self.ticket)): None}
            switched = *old.switched, stored.CommittedSwitch(self.ticket.hex(), version)
            new = replace(new, switched=switched[-_MAX_TICKETS:])
        return replace(
            new,
            logs=old.logs if self.logs is None else self.logs,
            shard=self.shard or old.shard,
            staged=updated(old.staged, staged, lambda switch: switch),
        )
