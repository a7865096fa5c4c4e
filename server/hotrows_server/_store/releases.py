"""This module publishes releases, which are named sets of tables and models, and undoes them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping

from hotrows import Conflict, NotFound, OutOfMemory
from hotrows._common.errors import Reason
from hotrows_server._models import Model
from hotrows_server._native import check_name
from hotrows_server._store.cancellation import NOT_CANCELLED, Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change, LoadedModel, LoadedTable, NewRelease
from hotrows_server._store.disk.data_files import write_idle_table, write_model
from hotrows_server._store.disk.directory import Lease
from hotrows_server._store.disk.manifest import DataFile, Release, SavedModel, SavedTable
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.snapshots import Snapshotter
from hotrows_server._store.write_pauses import frozen

_log = logging.getLogger("hotrows")


@contextlib.contextmanager
def _explaining_out_of_memory(kind: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemory as error:
        raise error._with(
            f"{error._problem}. The {kind}s to restore must fit beside the live ones until they "
            "are switched in",
            advice=f"drop a {kind}, perhaps one of this release",
        ) from None


# These are the tables built in advance for a rollback, each with the saved form that it was built
# from.
Restored = Mapping[str, tuple[SavedTable, LoadedTable]]


class ReleaseManager:
    """A `ReleaseManager` publishes releases and rolls the newest one back.

    Publishing saves the tables and models that the release replaces, in files or else in host
    memory. They are kept until the next release.
    """

    def __init__(self, catalog: Catalog, snapshots: Snapshotter | None) -> None:
        self._catalog, self._snapshots = catalog, snapshots
        self.published = self.rolled_back = 0

    def current(self) -> Release | None:
        """Return the newest release that has not been rolled back."""
        return next((r for r in self._catalog.manifest.releases if not r.rolled_back_at), None)

    def _find(self, name: str) -> Release | None:
        check_name(name, "release")
        return next((r for r in self._catalog.manifest.releases if r.name == name), None)

    def check_new(self, name: str) -> None:
        if (found := self._find(name)) and not found.rolled_back_at:
            raise Conflict(
                f"release '{name}' was published at version {found.version}; choose another name"
            )

    @contextlib.contextmanager
    def _locked(self, cancellation: Cancellation) -> Iterator[Lease | None]:
        """Take the catalog's lock, and yield a lease if there is a data directory.

        Without a log, publishing may take a snapshot, so the snapshot lock is taken first.
        """
        catalog = self._catalog
        with contextlib.ExitStack() as stack:
            lease = stack.enter_context(Lease(catalog.directory)) if catalog.directory else None
            if self._snapshots and not catalog.engine.logging:
                stack.enter_context(cancellation.holding(self._snapshots.lock))
            with cancellation.holding(catalog.lock):
                yield lease

    def _save(
        self, entry: TableEntry, version: int, lease: Lease | None, cancellation: Cancellation
    ) -> SavedTable:
        """Return the saved form of a frozen table, writing or copying the table if necessary."""
        catalog = self._catalog
        if lease is not None:
            if not catalog.is_unsaved(entry):
                return catalog.manifest.tables[entry.name]
            file = write_idle_table(lease, catalog.engine, entry, cancellation)
            return SavedTable.of(entry, version, file)
        copy = HostCopy(catalog.engine, entry)
        if not copy.buffered:
            raise copy.out_of_memory()
        copy.fill(cancellation)
        copy.list_keys()
        return SavedTable.of(entry, version, copy)

    def _save_model(self, name: str, lease: Lease | None) -> SavedModel | None:
        catalog = self._catalog
        if lease is not None and (lost := catalog.lost_models().get(name)):
            return SavedModel(lost.dtype, write_model(lease, name, catalog.onnx[name]))
        return catalog.manifest.models.get(name)

    def _files_replaced_by(self, load: Change) -> list[str]:
        manifest = self._catalog.manifest
        saved = [*map(manifest.tables.get, load.tables), *map(manifest.models.get, load.models)]
        files = (each.contents for each in saved if each)
        return [file.name for file in files if isinstance(file, DataFile)]

    def publish(self, name: str, load: Change, cancellation: Cancellation = NOT_CANCELLED) -> int:
        """Apply `load` as a release, and return the release's version."""
        catalog, tables, models = self._catalog, load.tables, load.models
        with self._locked(cancellation) as lease:
            self.check_new(name)
            if lease is not None:
                # The files of the replaced tables will be their only copies, so check that none is
                # lost.
                catalog.check_files(self._files_replaced_by(load))
            replaced = [catalog.entries[table] for table in tables if table in catalog.entries]
            with frozen(catalog.engine, replaced, cancellation.seconds_left()) as frozen_at:
                # Without a log, a crash and then a rollback could otherwise keep a write in some of
                # its tables and not in others.
                if self._snapshots and not catalog.engine.logging and catalog.unsaved():
                    self._snapshots.take(cancellation)
                previous: dict[str, SavedTable | None] = dict.fromkeys(tables)
                for entry in replaced:
                    previous[entry.name] = self._save(entry, frozen_at, lease, cancellation)
                previous_models = {model: self._save_model(model, lease) for model in models}
                release = NewRelease(name, previous, previous_models)
                cancellation.check()
                version = catalog.apply(dataclasses.replace(load, release=release))
            self.published += 1
        _log.info("published '%s' at version %d", name, version)
        return version

    def check_rollback(self, name: str, *, force: bool) -> Release:
        """Return the named release if it is the newest or is rolled back already, or else raise."""
        known = self._catalog.manifest.releases
        if (release := self._find(name)) is None:
            hint = f"the newest is '{known[0].name}'" if known else "none has been published"
            raise NotFound(f"there is no release '{name}'; {hint}")
        if not release.rolled_back_at and release is not known[0]:
            raise Conflict(
                f"release '{name}' cannot be rolled back: the tables that it replaced were "
                f"kept only until the next, and the newest is '{known[0].name}'; publish them "
                "again from their files"
            )
        if not release.rolled_back_at and not force:
            self._reject_if_replaced(name)
        return release

    def _reject_if_replaced(self, release: str) -> None:
        manifest = self._catalog.manifest
        # A rollback destroys nothing if the name has since been dropped, or is not among those that
        # it restores or drops.
        tables = sorted(manifest.tables.keys() & manifest.previous & set(manifest.replaced_tables))
        models = sorted(
            manifest.models.keys() & manifest.previous_models & set(manifest.replaced_models)
        )
        if later := [f"table '{t}'" for t in tables] + [f"model '{m}'" for m in models]:
            others = f" and {len(later) - 1:,} more" if later[1:] else ""
            raise Conflict(
                f"a rollback of release '{release}' would destroy {later[0]}{others}, which "
                f"{'were' if others else 'was'} loaded or created after the release",
                advice="to roll back anyway, pass force=True, or --force to the command",
                reason=Reason.REPLACED_SINCE_RELEASE,
                table=tables[0] if tables else None,
            )

    def prepare_rollback(self, name: str, force: bool, cancellation: Cancellation) -> Restored:
        """Restore a rollback's tables early, since low memory or a damaged file can fail that."""
        with self._locked(cancellation):
            if self.check_rollback(name, force=force).rolled_back_at:
                return {}
            previous = self._catalog.manifest.previous.items()
            return {
                k: (saved, self._restore(k, saved, cancellation)) for k, saved in previous if saved
            }

    def roll_back(
        self,
        name: str,
        force: bool,
        cancellation: Cancellation,
        ticket: bytes | None = None,
        prepared: Restored | None = None,
    ) -> int:
        """Undo a release, and return the version of the rollback. Repeating it changes no table.

        On a shard, `ticket` is recorded in the same manifest, and `prepared` is the result of
        `prepare_rollback`.
        """
        catalog = self._catalog
        with self._locked(cancellation):
            if version := self.check_rollback(name, force=force).rolled_back_at:
                if ticket is not None:
                    catalog.apply(Change(version=version, ticket=ticket))
                return version

            def table(name: str, saved: SavedTable) -> LoadedTable:
                source, loaded = (prepared or {}).get(name, (None, None))
                if loaded and source is saved:
                    return loaded
                return self._restore(name, saved, cancellation)

            previous = catalog.manifest.previous.items()
            tables = {k: table(k, saved) if saved else None for k, saved in previous}
            models = {
                k: self._restore_model(k, saved) if saved else None
                for k, saved in catalog.manifest.previous_models.items()
            }
            cancellation.check()
            change = Change(tables, models, new_version=True, rollback=True, ticket=ticket)
            version = catalog.apply(change)
            self.rolled_back += 1
        _log.info("rolled '%s' back at version %d", name, version)
        return version

    def _restore(self, name: str, saved: SavedTable, cancellation: Cancellation) -> LoadedTable:
        with _explaining_out_of_memory("table"):
            entry = self._catalog.restore(name, saved, cancellation)
        return LoadedTable(entry, saved.contents if isinstance(saved.contents, DataFile) else None)

    def _restore_model(self, name: str, saved: SavedModel) -> LoadedModel:
        onnx = self._catalog.read_model(saved)
        with _explaining_out_of_memory("model"):
            model = Model(name, onnx, saved.dtype, self._catalog.compute_runner)
        return LoadedModel(model, onnx, saved)
