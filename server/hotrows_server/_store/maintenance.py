"""This module runs a data directory's recovery, its background tasks and its last snapshot."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hotrows import Error, StorageError, Unavailable
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.manifest_file import MANIFEST
from hotrows_server._store.pacing import paced
from hotrows_server._store.recovery import recover
from hotrows_server._store.snapshots import Durability, Snapshotter

_log = logging.getLogger("hotrows")

SNAPSHOT_LOG_MIB = 256
_FLUSH_SECONDS, _MAINTENANCE_SECONDS = 1.0, 0.2
_HEADER_UPDATES_PER_FLUSH = 5  # Under `sync`, an update of the header costs no sync of its own.
# This is the longest pause between retries. Retries back off because even a snapshot that fails
# makes writes wait.
_RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class StorageConfig:
    """A `StorageConfig` is an open data directory, with the options for its log."""

    directory: Directory
    durability: Durability = Durability.SYNC
    snapshot_log_bytes: int = SNAPSHOT_LOG_MIB << 20


class StorageMaintenance:
    """A `StorageMaintenance` keeps a data directory recoverable while the server runs.

    Its threads flush the log, look for lost files, rewrite a lost or unsynced manifest, and take a
    snapshot when one is due.
    """

    def __init__(self, catalog: Catalog, storage: StorageConfig) -> None:
        self._catalog, self.storage = catalog, storage
        self.snapshots = Snapshotter(catalog, storage.directory, storage.durability)
        self.recovery_seconds = 0.0
        self._threads: list[threading.Thread] = []

    def open(self) -> None:
        began = time.monotonic()
        recover(self._catalog, self.storage.directory, self.storage.durability)
        self.recovery_seconds = time.monotonic() - began
        if self.storage.directory.read_only:
            return
        self._repeat("hotrows-keep", self._maintain, _MAINTENANCE_SECONDS, _RETRY_SECONDS)
        if self.storage.durability is Durability.ASYNC:
            self._repeat("hotrows-flush", self._flush, _FLUSH_SECONDS, _FLUSH_SECONDS)
        elif self.storage.durability is Durability.SYNC:
            seconds = _FLUSH_SECONDS / _HEADER_UPDATES_PER_FLUSH
            self._repeat("hotrows-header", self._record_synced_length, seconds, _FLUSH_SECONDS)

    def _flush(self) -> None:
        self._catalog.engine.sync_log()
        self._record_synced_length()

    def _record_synced_length(self) -> None:
        with self.snapshots.rotation_lock:
            self._catalog.engine.record_synced_length()

    def _repeat(self, name: str, task: Callable[[], None], seconds: float, limit: float) -> None:
        """Run `task` on a new thread every `seconds`, backing off up to `limit` while it fails."""

        def run() -> None:
            pause = retry = seconds
            while not self._catalog.stopping.wait(pause):
                began = time.monotonic()
                try:
                    task()
                    pause, retry = began + seconds - time.monotonic(), seconds
                except Exception as error:
                    if self._catalog.stopping.is_set() and isinstance(error, Unavailable):
                        return
                    _log.error("%s; trying again", error, exc_info=not isinstance(error, Error))
                    pause = retry = min(2 * retry, limit)

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()

    def _maintain(self) -> None:
        catalog = self._catalog
        catalog.check_files(self.storage.directory.files_due_a_check())
        self._restore_manifest()
        if self._snapshot_is_due():
            with self.snapshots.lock:
                if self._snapshot_is_due():
                    # A stop cancels this snapshot, because it takes one of its own.
                    self.snapshots.take(catalog.until_stopping)

    def _restore_manifest(self) -> None:
        directory = self.storage.directory
        if directory.sync_failed or MANIFEST in directory.lost:
            self._catalog.apply(Change())

    def _snapshot_is_due(self) -> bool:
        catalog = self._catalog
        if catalog.engine.log_lost or catalog.lost_file():
            return True
        size = catalog.log_bytes()
        # The first comparison avoids visiting every table in the usual case.
        return size >= self.storage.snapshot_log_bytes and size >= self.log_limit()

    def log_limit(self) -> int:
        """Return the size of log at which a snapshot is due.

        It is at least the size of the unsaved tables, so snapshots write no more than the log does,
        however large the tables are.
        """
        unsaved = sum(entry.nbytes() for entry in paced(self._catalog.unsaved()))
        return max(self.storage.snapshot_log_bytes, unsaved)

    def _compact_manifest(self) -> None:
        """Leave a manifest of one line, and remove the files that only its earlier lines list."""
        directory = self.storage.directory
        if directory.manifest_file.has_appended_lines:
            # Nothing is lost if this fails, as it does on a full disk.
            with contextlib.suppress(StorageError):
                self._catalog.apply(Change())
                directory.remove_unused_files()

    def close(self) -> None:
        catalog = self._catalog
        catalog.stopping.set()
        for thread in self._threads:
            thread.join()
        try:
            if self._threads:
                try:
                    catalog.check_files()
                    self._restore_manifest()
                    if catalog.log_bytes() or catalog.unsaved() or catalog.lost_file():
                        self.snapshots.take()
                    self._compact_manifest()
                finally:
                    catalog.engine.sync_log()
                    # An error here must not hide the snapshot's error.
                    with contextlib.suppress(StorageError):
                        self._record_synced_length()
        finally:
            with self.snapshots.lock, catalog.lock:
                catalog.engine.reject_writes("the data directory is closed")
                self.storage.directory.close()
