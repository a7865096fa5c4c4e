"""This module keeps the live tables and models in step with the manifest that describes them."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Mapping

from hotrows import InvalidRequest, NotFound
from hotrows_server import _native
from hotrows_server._models import Model
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._native import check_name
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.change import Change, updated
from hotrows_server._store.disk.data_files import read_table, read_whole
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.log_files import first_record_offset
from hotrows_server._store.disk.manifest import (
    DataFile,
    Difference,
    Manifest,
    SavedModel,
    SavedTable,
)
from hotrows_server._store.disk.manifest_file import MANIFEST
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.shard_identity import ShardIdentity, reconcile_identity
from hotrows_server._store.write_pauses import frozen, write_barrier

# Names are used as metric labels, so their number must be bounded.
MAX_TABLES, MAX_MODELS = 4096, 256


def _check_count(kind: str, present: Collection[str], names: Iterable[str], limit: int) -> None:
    if len(present) + len({name for name in names if name not in present}) > limit:
        raise InvalidRequest(f"there would be over {limit} {kind}, the limit; drop one")


class Catalog:
    """A `Catalog` holds the live tables and models and the manifest, and applies changes to them.

    `apply` takes `lock`. A caller also takes it around `apply` if its change depends on the current
    state. Locks are taken in this order: `ShardSwitches._lock`, `Snapshotter.lock`, this `lock`,
    and then the engine's write barrier.
    """

    def __init__(
        self,
        engine: _native.Engine,
        compute_runner: ComputeRunner,
        directory: Directory | None,
        identity: ShardIdentity | None,
    ) -> None:
        self.engine, self.compute_runner, self.directory = engine, compute_runner, directory
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self.until_stopping = Cancellation(event=self.stopping)
        self._rejection_lock = threading.Lock()
        self._rejection: str | None = None
        self._models_lock = threading.Lock()
        self.on_models_retired: Callable[[], None] = lambda: None
        # These mappings are replaced and never modified, so that readers need no lock.
        self.entries: Mapping[str, TableEntry] = {}
        self.models: Mapping[str, Model] = {}
        # A `Model` does not keep its ONNX bytes, and a snapshot needs them if their file is lost.
        self.onnx: Mapping[str, bytes] = {}
        self.manifest = Manifest(engine.epoch, shard=identity)
        if directory is not None and (found := directory.initial_manifest) is not None:
            shard = reconcile_identity(identity, found.shard, directory)
            self.manifest = dataclasses.replace(found, shard=shard)
        if identity is not None:
            engine.shard = identity.index, identity.count

    def entry(self, name: str) -> TableEntry:
        if (entry := self.entries.get(name)) is None:
            _native.raise_table_not_found(name)
        return entry

    def model(self, name: str) -> Model:
        """Return a live model, or raise NotFound.

        A caller that has read a release's tables is sure to get that release's models, because a
        switch holds `_models_lock` while it replaces both.
        """
        with self._models_lock:
            if (model := self.models.get(name)) is not None:
                return model
            saved = name in self.onnx
        check_name(name, "model")
        if saved:
            raise NotFound(
                f"model '{name}' is saved, but this server could not load it, and logged why when "
                "it started; replace it, or drop it"
            )
        raise NotFound(
            f"there is no model '{name}'; load it with load_model(), or see `hotrows status` for "
            "those that exist"
        )

    def is_unsaved(self, entry: TableEntry) -> bool:
        if (saved := self.manifest.tables.get(entry.name)) is None:
            return False
        return entry.table.changed_at > saved.version or self._is_lost(saved.contents)

    def _is_lost(self, contents: object) -> bool:
        lost = self.directory.lost if self.directory else ()
        return isinstance(contents, DataFile) and contents.name in lost

    def unsaved(self) -> list[TableEntry]:
        """Return the tables that have had writes since their files were made, or have lost them."""
        if self.directory and self.directory.lost:
            return [entry for entry in self.entries.values() if self.is_unsaved(entry)]
        # A snapshot calls this while all writes wait, so the usual case avoids a call per table.
        tables = self.manifest.tables
        return [
            entry
            for name, entry in self.entries.items()
            if name in tables and entry.table.changed_at > tables[name].version
        ]

    def lost_models(self) -> dict[str, SavedModel]:
        return {k: each for k, each in self.manifest.models.items() if self._is_lost(each.contents)}

    def lost_file(self) -> str | None:
        """Return the name of a lost file that recovery would need. A snapshot replaces it."""
        if self.directory is None or not (lost := self.directory.lost):
            return None
        return next((f.name for f in self.manifest.files(live_only=True) if f.name in lost), None)

    def _update_write_rejection(self, directory: Directory) -> None:
        """Make the engine reject writes for as long as a restart might not recover them."""
        with self._rejection_lock:
            if (rejection := self._reason_to_reject_writes(directory)) != self._rejection:
                self.engine.reject_writes(rejection)
                self._rejection = rejection

    def _reason_to_reject_writes(self, directory: Directory) -> str | None:
        if directory.removed:
            return "the server's data directory has been removed, so export the tables and restart"
        # A restart might find either manifest, and so replay writes onto the wrong tables.
        if directory.sync_failed:
            return "the server cannot sync its data directory, and takes no writes until it can"
        if MANIFEST in directory.lost:
            return f"the server has lost its {MANIFEST}, and takes no writes until it is rewritten"
        if name := self.lost_file():
            return f"the server has lost its file {name}, and takes no writes until a snapshot ends"
        return None

    def log_bytes(self) -> int:
        """Count the bytes of the logs' records, without the files' headers."""
        active = self.engine.log_size  # It is 0 until a log is open.
        return sum(
            max(0, (active if log.size is None else log.size) - first_record_offset(log))
            for log in self.manifest.logs
        )

    def check_table_count(self, *names: str) -> None:
        _check_count("tables", self.entries, names, MAX_TABLES)

    def check_model_count(self, *names: str) -> None:
        _check_count("models", self.manifest.models, names, MAX_MODELS)

    def restore(self, name: str, saved: SavedTable, cancellation: Cancellation) -> TableEntry:
        """Build a table from its saved form. Requests cannot find it until it is switched in."""
        contents, settings = saved.contents, saved.settings
        if contents is None:
            entry = TableEntry.make(self.engine, name, settings, cancellation)
        elif isinstance(contents, HostCopy):
            entry = contents.restore(cancellation)
        else:
            assert self.directory is not None
            entry = read_table(self.engine, self.directory, contents, name, settings, cancellation)
        entry.table.stamp, entry.table.created_at = saved.stamp, saved.created_at
        return entry

    def read_model(self, saved: SavedModel) -> bytes:
        if isinstance(saved.contents, bytes):
            return saved.contents
        assert self.directory is not None
        return read_whole(self.directory, saved.contents)

    def check_files(self, names: Iterable[str] | None = None) -> None:
        """Look for lost or damaged files, and reject writes while a restart would need one.

        With `names`, this checks only those files, the manifest and the active log.
        """
        assert self.directory is not None
        try:
            self.directory.check_files(names, self.engine.find_damaged_log())
        finally:
            self._update_write_rejection(self.directory)

    def apply(self, change: Change) -> int:
        """Make a change durable and then visible, and return the version at which it took effect.

        The files that the change lists must be on disk already. If this raises, the live tables,
        the models and `manifest` stay as they were.
        """
        with self.lock:
            if change.is_switch:
                return self._switch(change)
            self.commit(change)
            return change.version

    def _switch(self, change: Change) -> int:
        engine, tables, models = self.engine, change.tables, change.models
        self.check_table_count(*(name for name, loaded in tables.items() if loaded))
        self.check_model_count(*(name for name, loaded in models.items() if loaded))
        retires = bool(models.keys() & self.models.keys())
        with self._pause_for(change) as version:
            version += change.new_version
            engine.sync_log()  # Otherwise a power cut could keep this change but lose older writes.
            for loaded in filter(None, tables.values()):
                loaded.entry.table.created_at = version
            old_manifest = self.manifest
            self.commit(dataclasses.replace(change, version=version))
            old = self.entries, self.models, self.onnx
            handles = {name: loaded and loaded.entry.table for name, loaded in tables.items()}
            with self._models_lock:
                engine.switch_tables(handles, version)
                self.models = updated(self.models, models, lambda loaded: loaded.model)
                self.onnx = updated(self.onnx, models, lambda loaded: loaded.onnx)
            self.entries = updated(self.entries, tables, lambda loaded: loaded.entry)
        del old, old_manifest  # Freeing memory can take a while, so this is outside the barrier.
        if retires:
            self.on_models_retired()
        return version

    def _pause_for(self, change: Change) -> contextlib.AbstractContextManager[int]:
        """Pause the writes that must wait for a switch, and yield the version before it."""
        engine = self.engine
        # The manifest must have the change's version before any write gets a later one.
        if change.new_version:
            engine.sync_log()  # Sync most of the log now, before writes have to wait.
            return write_barrier(engine)
        # The log refers to tables by name, so no write to a table that is being dropped may be
        # logged after this version.
        dropped = [self.entries[name] for name in change.tables if name in self.entries]
        if self.directory and dropped:
            return frozen(engine, dropped)
        return contextlib.nullcontext(engine.version)

    def commit(self, change: Change) -> None:
        """Store the new manifest, without taking `lock` or switching anything in the engine.

        Use `apply` instead, except in recovery, which runs alone, and in a snapshot's log rotation,
        which runs while the snapshot's own thread holds `lock`.
        """
        manifest = change.applied_to(self.manifest)
        if (directory := self.directory) is None:
            self.manifest = manifest
            return
        try:
            directory.commit(manifest, Difference(self.manifest, manifest, change.table_names))
            self.manifest = manifest
        finally:
            self._update_write_rejection(directory)
