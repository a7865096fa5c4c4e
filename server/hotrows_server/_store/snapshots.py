"""This module takes snapshots, which save the changed tables so that old logs can be removed."""

import contextlib
import dataclasses
import enum
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from hotrows._common.formatting import format_bytes
from hotrows_server._store.cancellation import NOT_CANCELLED, Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change, NewSnapshot
from hotrows_server._store.disk.data_files import write_ids, write_model, write_table
from hotrows_server._store.disk.directory import Directory, Lease
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES, new_log
from hotrows_server._store.disk.manifest import DataFile, SavedModel, SavedTable
from hotrows_server._store.disk.threads import map_in_parallel, run_in_background
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.pacing import paced
from hotrows_server._store.write_pauses import FrozenTables, write_barrier

_log = logging.getLogger("hotrows")


class Durability(enum.StrEnum):
    """A `Durability` says when writes reach the disk, as the `--durability` option does."""

    SYNC = "sync"
    ASYNC = "async"
    SNAPSHOTS = "snapshots"


class _NextLog(NamedTuple):
    """A `_NextLog` is the new, open log file that receives the writes after a snapshot."""

    file: DataFile
    fd: int


def open_log(catalog: Catalog, log: DataFile, fd: int, durability: Durability) -> None:
    assert catalog.directory is not None
    catalog.engine.open_log(catalog.directory.fileno(), log.name, fd, durability is Durability.SYNC)


class Snapshotter:
    """A `Snapshotter` takes one snapshot at a time. Its `lock` is taken before the catalog's."""

    def __init__(self, catalog: Catalog, directory: Directory, durability: Durability) -> None:
        self._catalog, self._engine = catalog, catalog.engine
        self._directory, self._durability = directory, durability
        self.lock = threading.RLock()
        # This keeps a log's header from changing once the manifest records the log's size.
        self.rotation_lock = threading.Lock()
        self.count = 0
        self.seconds = self.pause_seconds = 0.0  # These describe the last snapshot.

    def take(self, cancellation: Cancellation = NOT_CANCELLED) -> int:
        """Take a snapshot, and return the version that it saved."""
        began = time.monotonic()
        self._catalog.check_files()
        with (
            cancellation.holding(self.lock),
            Lease(self._directory) as lease,
            self._next_log(lease) as log,
        ):
            self._save_lost_models(lease)
            version, size = self._save(lease, log, cancellation)
            self.count, self.seconds = self.count + 1, time.monotonic() - began
        _log.info(
            "saved version %d, %s, in %.2f seconds; writes waited %.3f",
            *(version, format_bytes(size), self.seconds, self.pause_seconds),
        )
        return version

    @contextlib.contextmanager
    def _next_log(self, lease: Lease) -> Iterator[_NextLog | None]:
        if not self._engine.logging:
            yield None
            return
        file = new_log(lease)
        directory = self._directory
        with directory.operation("take a snapshot"), directory.opened(file.name, os.O_RDWR) as fd:
            yield _NextLog(file, fd)

    def _save_lost_models(self, lease: Lease) -> None:
        catalog = self._catalog
        if not catalog.lost_models():
            return
        with catalog.lock:
            resaved = {
                name: SavedModel(saved.dtype, write_model(lease, name, catalog.onnx[name]))
                for name, saved in catalog.lost_models().items()
            }
            catalog.apply(Change(resaved_models=resaved))

    def _save(
        self, lease: Lease, log: _NextLog | None, cancellation: Cancellation
    ) -> tuple[int, int]:
        """Save the changed tables, and return the version and the number of bytes written."""
        catalog, engine = self._catalog, self._engine
        copies: dict[TableEntry, HostCopy] = {}
        for entry in paced(catalog.unsaved()):
            cancellation.check()
            copies[entry] = HostCopy(engine, entry)
        # A lost log takes no writes, and is replaced only after the tables are saved.
        rotates = log is not None and not engine.log_lost
        with FrozenTables() as frozen:
            with cancellation.holding(catalog.lock):
                if rotates:
                    engine.sync_log()  # Sync most of the log now, before writes have to wait.
                with write_barrier(engine, cancellation.seconds_left()) as version:
                    paused = time.monotonic()
                    frozen.freeze(changed := catalog.unsaved())
                    if log and rotates:
                        self._rotate(log)
            copies = {entry: copies.get(entry) or HostCopy(engine, entry) for entry in changed}
            files = self._copy_and_thaw(copies, frozen, lease, cancellation)
            self.pause_seconds = time.monotonic() - paused
        files |= self._write_copies(copies, lease, cancellation)
        run_in_background(copies.clear)
        self._commit(lease, version, files, log, cancellation)
        if log and not rotates:
            open_log(catalog, log.file, log.fd, self._durability)
        return version, sum(file.size or 0 for file in files.values())

    @staticmethod
    def _copy_and_thaw(
        copies: dict[TableEntry, HostCopy],
        frozen: FrozenTables,
        lease: Lease,
        cancellation: Cancellation,
    ) -> dict[TableEntry, DataFile]:
        """Fill the copies, and return the files of the tables that the host has no room to copy.

        The smallest come first, so that no table's writes wait for the copying of a larger one.
        """
        unbuffered, files = [], {}
        for entry in paced(sorted(copies, key=TableEntry.nbytes)):
            copies[entry].fill(cancellation)
            if copies[entry].buffered:
                frozen.thaw(entry)
            else:
                unbuffered.append(entry)
        for entry in unbuffered:
            files[entry] = write_table(lease, copies[entry], cancellation)
            frozen.thaw(entry)
        return files

    def _write_copies(
        self, copies: dict[TableEntry, HostCopy], lease: Lease, cancellation: Cancellation
    ) -> dict[TableEntry, DataFile]:
        def write(entry: TableEntry) -> tuple[TableEntry, DataFile]:
            return entry, write_table(lease, copies[entry], cancellation, sync_name=False)

        buffered = [entry for entry, copy in copies.items() if copy.buffered]
        # A small file mostly waits for its sync, so several are written at once. A large one
        # already has several threads.
        files = dict(map_in_parallel(write, [e for e in buffered if copies[e].is_small]))
        files |= [write(entry) for entry in buffered if entry not in files]
        with self._directory.operation("take a snapshot"):
            self._directory.sync()
        return files

    def _rotate(self, log: _NextLog) -> None:
        """Sync the active log and start the next. The snapshot's thread holds the catalog's lock.

        Because the sync comes first, a manifest that lists a later log proves that the earlier log
        is complete.
        """
        catalog = self._catalog
        self._engine.sync_log()
        # The engine reports damage only for the active log, so check before leaving that log.
        catalog.check_files(each.name for each in catalog.manifest.logs)
        *older, last = catalog.manifest.logs
        # An empty log is left out, or snapshots that keep failing would pile up empty logs.
        if (size := self._engine.log_size) > FILE_HEADER_BYTES:
            older.append(dataclasses.replace(last, size=size))
        with self.rotation_lock:
            catalog.commit(Change(logs=(*older, log.file)))
            open_log(catalog, log.file, log.fd, self._durability)

    def _commit(
        self,
        lease: Lease,
        version: int,
        files: dict[TableEntry, DataFile],
        log: _NextLog | None,
        cancellation: Cancellation,
    ) -> None:
        catalog = self._catalog
        ids, forgotten_ages = self._engine.save_write_ids(version)
        ids_file = write_ids(lease, ids)
        with cancellation.holding(catalog.lock):
            saved = {
                entry.name: SavedTable.of(entry, version, file)
                for entry, file in files.items()
                if catalog.entries.get(entry.name) is entry  # It was not dropped or replaced since.
            }
            snapshot = NewSnapshot(saved, ids_file, *forgotten_ages)
            logs = (log.file,) if log else ()
            catalog.apply(Change(version=version, snapshot=snapshot, logs=logs))
