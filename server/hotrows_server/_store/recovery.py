"""This module recovers a data directory at startup.

It reads each table and model from its file, replays the writes in the logs, and then opens a log
for new writes.
"""

import dataclasses
import logging
import os
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hotrows import InvalidRequest, OutOfMemory, Unavailable
from hotrows._common.formatting import format_bytes
from hotrows_server._models import Model
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change
from hotrows_server._store.disk.data_files import read_whole
from hotrows_server._store.disk.directory import RESTORE, Directory, Lease
from hotrows_server._store.disk.log_files import LogReader, first_record_offset, log_format, new_log
from hotrows_server._store.disk.manifest import DataFile
from hotrows_server._store.disk.page_cache import CachedPages, reading_ahead
from hotrows_server._store.snapshots import Durability, open_log

_log = logging.getLogger("hotrows")

_BATCH_BYTES, _BATCH_WRITES = 32 << 20, 1024


class _ReplayedLog(NamedTuple):
    """A `_ReplayedLog` is the result of replaying one log file."""

    log: DataFile
    writes: int
    # These are the offsets of the last complete records, which may never have been synced.
    tail: range
    # Whether the log is damaged after `tail`, and the user has chosen to discard all later writes.
    discards_rest: bool


def _batches(reader: LogReader) -> Iterator[list[tuple[int, bytes]]]:
    batch, start = [], 0
    for record in reader.records():
        batch.append(record)
        if len(batch) == _BATCH_WRITES or reader.end - start >= _BATCH_BYTES:
            yield batch
            batch, start = [], reader.end
    if batch:
        yield batch


def _require_consent_to_discard(directory: Directory, log: DataFile, offset: int, how: str) -> None:
    """Raise unless the user has created the marker file that allows discarding later writes.

    The user cannot consent by truncating the log, since that would look like more damage.
    """
    marker = f"{log.name.removesuffix('.log')}.discard-from-{offset}"
    if not directory.has(marker):
        command = f"touch {shlex.quote(str(directory.path / marker))}"
        discard = f"give up all writes from offset {offset} on with `{command}`, and start again"
        raise directory.damaged(log.name, how, f"{RESTORE}, or {discard}")
    _log.warning("discarding all writes from offset %d of %s on, as asked", offset, log.name)


def _replay(catalog: Catalog, directory: Directory, log: DataFile) -> _ReplayedLog:
    since = {name: saved.version for name, saved in catalog.manifest.tables.items()}
    count = 0
    with (
        directory.operation(f"read {log.name}"),
        directory.opened(log.name, os.O_RDONLY) as fd,
        ThreadPoolExecutor(1, "hotrows-replay") as thread,
    ):
        reader = LogReader(fd, log)
        batches = _batches(reader)
        batch = next(batches, None)
        while batch is not None:
            if catalog.stopping.is_set():
                raise Unavailable("the server is stopping")
            replayed = thread.submit(catalog.engine.replay, batch, since, log_format(log))
            count, batch = count + len(batch), next(batches, None)
            replayed.result()
        if how := reader.damage():
            _require_consent_to_discard(directory, log, reader.end, how)
        elif reader.end < reader.size:
            _log.warning(
                "%s ends in %s of writes that were cut short; leaving them out",
                log.name,
                format_bytes(reader.size - reader.end),
            )
    return _ReplayedLog(log, count, range(reader.synced, reader.end), how is not None)


def _replay_logs(catalog: Catalog, directory: Directory) -> list[_ReplayedLog]:
    replayed = []
    with reading_ahead(directory, catalog.manifest.logs):
        for log in catalog.manifest.logs:
            replayed.append(_replay(catalog, directory, log))
            if replayed[-1].discards_rest:
                break
    return replayed


def _restore_write_ids(catalog: Catalog, directory: Directory) -> None:
    manifest = catalog.manifest
    ids = b"" if manifest.write_ids is None else read_whole(directory, manifest.write_ids)
    records = np.frombuffer(ids, np.uint8)
    ages = manifest.forgotten_age, manifest.forgotten_named_age
    catalog.engine.restore_write_ids(manifest.epoch, records, ages)


def _restore_models(catalog: Catalog) -> None:
    models, onnx = {}, {}
    for name, saved in catalog.manifest.models.items():
        if catalog.stopping.is_set():
            raise Unavailable("the server is stopping")
        onnx[name] = catalog.read_model(saved)
        try:
            models[name] = Model(name, onnx[name], saved.dtype, catalog.compute_runner)
        except InvalidRequest as error:
            # Limits differ between devices. The server must still start, since only a running
            # server can drop the model.
            _log.error("model '%s' stays saved, but cannot run here: %s", name, error)
    catalog.models, catalog.onnx = models, onnx


def _cached_log_pages(catalog: Catalog, directory: Directory) -> CachedPages | None:
    """Return the cached pages of the log that was being written, if there is such a log."""
    logs = catalog.manifest.logs
    if not logs or logs[-1].size is not None:
        return None
    name = logs[-1].name
    with directory.operation(f"read {name}"), directory.opened(name, os.O_RDONLY) as fd:
        return CachedPages(fd)


def _sync_log_tail(directory: Directory, last: _ReplayedLog, cached: CachedPages | None) -> None:
    """Cut the log after its last complete record, and sync it.

    A killed server may not have synced its last writes, and reads are about to see them.
    """
    with directory.opened(last.log.name, os.O_RDWR) as fd:
        os.ftruncate(fd, last.tail.stop)
        if cached is not None:
            cached.write_again(fd, last.tail)
        os.fsync(fd)


def _prepare_for_writes(
    catalog: Catalog,
    directory: Directory,
    durability: Durability,
    replayed: list[_ReplayedLog],
    cached: CachedPages | None,
) -> None:
    """Make the recovered state durable, and open the log that new writes go to."""
    logs, logging_on = [each.log for each in replayed], durability is not Durability.SNAPSHOTS
    if directory.initial_manifest is None:
        # The manifest comes first, since a directory with files but no manifest counts as damaged.
        catalog.commit(Change())
    # A killed server may not have synced its manifest. That must happen before the lease below
    # ends, which removes the files of the older manifest.
    with directory.operation("sync it"):
        directory.sync()
        directory.manifest_file.sync_after_restart()
        directory.make_private()
    with Lease(directory) as lease, directory.operation("open its log"):
        if replayed and ((last := replayed[-1]).log.size is None or last.discards_rest):
            _sync_log_tail(directory, last, cached)
            if last.discards_rest or log_format(last.log) == 1 or not logging_on:
                logs.pop()
                if last.tail.stop > first_record_offset(last.log):
                    logs.append(dataclasses.replace(last.log, size=last.tail.stop))
        if logging_on and (not logs or logs[-1].size is not None):
            logs.append(new_log(lease))
        if tuple(logs) != catalog.manifest.logs:
            catalog.commit(Change(logs=tuple(logs)))
        if logging_on:
            with directory.opened(logs[-1].name, os.O_RDWR) as fd:
                open_log(catalog, logs[-1], fd, durability)


def recover(catalog: Catalog, directory: Directory, durability: Durability) -> None:
    began = time.monotonic()
    _restore_write_ids(catalog, directory)
    cached = _cached_log_pages(catalog, directory)
    try:
        entries = {
            name: catalog.restore(name, saved, catalog.until_stopping)
            for name, saved in catalog.manifest.tables.items()
        }
        tables = {name: entry.table for name, entry in entries.items()}
        catalog.engine.switch_tables(tables, catalog.manifest.version)
        catalog.entries = entries
        _restore_models(catalog)
        # Replay reads the logs ahead, which caches every page, so `cached` must be taken before it.
        replayed = _replay_logs(catalog, directory)
    except OutOfMemory as error:
        raise error._with(
            f"cannot open data directory {directory} here: {error._problem}",
            advice="to export or drop tables, open it where there is more memory, as with "
            "--device cpu and no --memory",
        ) from None
    if not directory.read_only:
        _prepare_for_writes(catalog, directory, durability, replayed, cached)
    writes = sum(each.writes for each in replayed)
    _log.info(
        "recovered %d tables and %d logged writes from %s in %.2f seconds, at version %d",
        *(len(entries), writes, directory, time.monotonic() - began, catalog.engine.version),
    )
