"""The live tables and models, and the manifest that describes them, which change together."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from hotrows import InvalidRequest, NotFound
from hotrows_server import _native
from hotrows_server._models import Model
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._native import check_name
from hotrows_server._store.disk.data_files import read_table, read_whole
from hotrows_server._store.disk.directory import MANIFEST, Directory
from hotrows_server._store.disk.log_files import first_record_offset
from hotrows_server._store.disk.manifest import DataFile, Manifest, SavedModel, SavedTable
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy, write_barrier
from hotrows_server._store.shard_identity import ShardIdentity, reconcile_identity

_T = TypeVar("_T")

# Names are metric labels, so there must be a bound on them.
MAX_TABLES, MAX_MODELS = 4096, 256

# A table, and the file that has its contents. Without one it is as created, or in memory alone.
LoadedTable = tuple[TableEntry, DataFile | None]
# Takes the version of a switch, and returns what else changes in the manifest with it.
Amend = Callable[[int], dict[str, Any]]


class LoadedModel(NamedTuple):
    """A model, with what it was made from."""

    model: Model
    onnx: bytes
    saved: SavedModel


def _changed(
    old: Mapping[str, _T], changes: Mapping[str, Any], part: Callable[[Any], _T]
) -> dict[str, _T]:
    """Return a copy that has a part of each change, and lacks the names that change to None."""
    kept = {name: each for name, each in old.items() if name not in changes}
    return kept | {name: part(each) for name, each in changes.items() if each is not None}


def _replaced(
    known: Iterable[str], released: Collection[str], changes: Mapping[str, object]
) -> list[str]:
    """Add the names of the newest release that these changes give to new tables or models."""
    return sorted({*known, *(name for name, new in changes.items() if new and name in released)})


def _check_count(kind: str, present: Collection[str], names: Iterable[str], limit: int) -> None:
    if len(present) + len({name for name in names if name not in present}) > limit:
        raise InvalidRequest(f"there would be over {limit} {kind}, the limit; drop one")


class Catalog:
    """Changes need `lock`, which comes before any hold on writes."""

    def __init__(
        self,
        engine: _native.Engine,
        computer: ComputeRunner,
        directory: Directory | None,
        identity: ShardIdentity | None,
    ) -> None:
        self.engine, self.computer, self.directory = engine, computer, directory
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._rejection_lock = threading.Lock()
        self._rejection: str | None = None
        self._models_lock = threading.Lock()
        self.on_models_retired: Callable[[], None] = lambda: None
        # These are replaced, never changed, so that reading them need not wait.
        self.entries: Mapping[str, TableEntry] = {}
        self.models: Mapping[str, Model] = {}
        # A model cannot give its bytes back, and a snapshot needs them if their file is lost.
        self.onnx: Mapping[str, bytes] = {}
        self.manifest = Manifest(engine.epoch, shard=identity)
        if directory is not None and (found := directory.initial_manifest) is not None:
            self.manifest = dataclasses.replace(
                found, shard=reconcile_identity(identity, found.shard, directory)
            )
        if identity is not None:
            engine.shard = identity.index, identity.count

    def entry(self, name: str) -> TableEntry:
        if (entry := self.entries.get(name)) is None:
            _native.refuse_table(name)
        return entry

    def model(self, name: str) -> Model:
        """Whoever has read a release's tables gets its models from then on."""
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
        changed: bool = entry.table.counts()["changed_at"] > saved.version
        lost = self.directory.lost if self.directory else ()
        return changed or (isinstance(saved.contents, DataFile) and saved.contents.name in lost)

    def unsaved(self) -> list[TableEntry]:
        """Return the tables that have had writes since their files were made, or have lost them."""
        return [entry for entry in self.entries.values() if self.is_unsaved(entry)]

    def lost_models(self) -> dict[str, SavedModel]:
        lost = self.directory.lost if self.directory else ()
        return {
            name: saved
            for name, saved in self.manifest.models.items()
            if isinstance(saved.contents, DataFile) and saved.contents.name in lost
        }

    def lost_file(self) -> str | None:
        """Return one that a start would need. A snapshot makes up for it."""
        if self.directory is None or not (lost := self.directory.lost):
            return None
        return next((f.name for f in self.manifest.files(live_only=True) if f.name in lost), None)

    def _update_write_rejection(self, directory: Directory) -> None:
        """Refuse them for as long as a restart might not bring them back."""
        with self._rejection_lock:
            if (rejection := self._reason_to_reject_writes(directory)) != self._rejection:
                self.engine.refuse_writes(rejection)
                self._rejection = rejection

    def _reason_to_reject_writes(self, directory: Directory) -> str | None:
        if directory.removed:
            return "the server's data directory has been removed, so export the tables and restart"
        if directory.sync_failed:  # A restart could replay them onto either manifest's tables.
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

    def restore(self, name: str, saved: SavedTable) -> TableEntry:
        """Return a table that is not listed yet."""
        contents, settings = saved.contents, saved.settings
        if contents is None:
            entry = TableEntry.make(self.engine, name, settings)
        elif isinstance(contents, HostCopy):
            entry = contents.restore()
        else:
            assert self.directory is not None
            entry = read_table(self.engine, self.directory, contents, name, settings, self.stopping)
        entry.table.stamp, entry.table.made_at = saved.stamp, saved.made_at
        return entry

    def read_model(self, saved: SavedModel) -> bytes:
        if isinstance(saved.contents, bytes):
            return saved.contents
        assert self.directory is not None
        return read_whole(self.directory, saved.contents)

    def commit(self, **changes: Any) -> None:
        """Change the manifest."""
        manifest = dataclasses.replace(self.manifest, **changes)
        if (directory := self.directory) is None:
            self.manifest = manifest
            return
        try:
            directory.commit(manifest)
            self.manifest = manifest
        finally:
            self._update_write_rejection(directory)

    def check_files(self) -> None:
        assert self.directory is not None
        try:
            self.directory.check_files(self.engine.find_damaged_log())
        finally:
            self._update_write_rejection(self.directory)

    def switch(
        self,
        tables: Mapping[str, LoadedTable | None],
        models: Mapping[str, LoadedModel | None],
        *,
        new_version: bool,
        amend: Amend = lambda _: {},
    ) -> int:
        """Add, replace and drop tables and models at one moment; return the version from then."""
        engine = self.engine
        self.check_table_count(*(name for name, filled in tables.items() if filled))
        self.check_model_count(*(name for name, built in models.items() if built))
        retires = bool(models.keys() & self.models.keys())
        # The log names tables, so no write to an old one may be logged after this version.
        holds = new_version or (self.directory and tables.keys() & self.entries.keys())
        with write_barrier(engine) if holds else contextlib.nullcontext(engine.version) as version:
            version += new_version
            engine.sync_log()  # Or a power cut could keep this change, and lose earlier ones.
            for entry, _ in filter(None, tables.values()):
                entry.table.made_at = version
            was = self.manifest
            changes = {
                "version": version,
                "tables": _changed(
                    was.tables, tables, lambda t: SavedTable.of(t[0], version, t[1])
                ),
                "models": _changed(was.models, models, lambda built: built.saved),
                "replaced_tables": _replaced(was.replaced_tables, was.previous, tables),
                "replaced_models": _replaced(was.replaced_models, was.previous_models, models),
            }
            self.commit(**changes | amend(version))
            old = self.entries, self.models, self.onnx
            handles = {name: each and each[0].table for name, each in tables.items()}
            with self._models_lock:
                engine.switch_tables(handles, version)
                self.models = _changed(self.models, models, lambda built: built.model)
                self.onnx = _changed(self.onnx, models, lambda built: built.onnx)
            self.entries = _changed(self.entries, tables, lambda filled: filled[0])
        del old, was  # Only now, as freeing their memory can take a while.
        if retires:
            self.on_models_retired()
        return version
