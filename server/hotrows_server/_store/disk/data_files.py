"""This module writes and reads the files of tables, models and write ids, with checksums.

A table is a safetensors file that several threads transfer in chunks. Models and write ids are
transferred in one call, under one checksum.
"""

import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common import table_file as names
from hotrows._common.dtypes import FLOAT32, FLOATS, INT64, float_code
from hotrows._common.settings import Settings
from hotrows._common.table_file import Span, TableMetadata
from hotrows_server import _native
from hotrows_server._store.cancellation import NOT_CANCELLED, Cancellation
from hotrows_server._store.disk.directory import Directory, Lease
from hotrows_server._store.disk.manifest import DataFile
from hotrows_server._store.disk.threads import map_in_parallel, overlapping
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import (
    CHUNK_BYTES,
    SMALL_BYTES,
    Bytes,
    HostCopy,
    Part,
    StringKeys,
    assign_slots,
    flat_bytes,
)

_HEADER = "header"
_PARTS = {Part.STATE: names.STATE, Part.ROWS: names.ROWS}

# This is the CRC-32C of a chunk and the chunk's size.
_Checksum = tuple[int, int]


def _in_chunks(work: Callable[[Any], _Checksum], chunks: Sequence[Any]) -> int:
    """Run `work` on each chunk in parallel, and return the checksum of their concatenation."""
    checksum = 0
    for chunk, size in map_in_parallel(work, chunks):
        checksum = _native.join_crc32c(checksum, chunk, size)
    return checksum


def _write_at(directory: Directory, fd: int, at: int, data: Bytes) -> _Checksum:
    directory.writer.write(fd, at, data.data)
    return _native.crc32c(data), len(data)


def _read_at(fd: int, at: int, into: Bytes) -> _Checksum:
    done = 0
    while done < len(into) and (count := os.preadv(fd, [into[done:].data], at + done)):
        done += count
    return _native.crc32c(into[:done]), done


def _key_tensors(copy: HostCopy) -> dict[str, NDArray[Any]]:
    if isinstance(copy.keys, StringKeys):
        return {names.KEY_ENDS: copy.keys.ends, names.KEY_BYTES: copy.keys.data}
    return {} if copy.keys is None else {names.KEYS: copy.keys.view(copy.settings.key_type)}


def _layout(copy: HostCopy) -> tuple[bytes, dict[str, Span]]:
    """Return the file's header and the location of each tensor."""
    held = copy.settings.dtype
    dtypes = {
        Part.STATE: FLOAT32,
        Part.ROWS: np.dtype(np.uint8) if held == "int8" else FLOATS[float_code(held)],
    }
    tensors, key_type = {}, copy.settings.key_type
    if key_type == "string":
        tensors[names.KEY_ENDS] = Span(INT64, (copy.size,))
    elif copy.settings.num_rows is None:
        tensors[names.KEYS] = Span(np.dtype(key_type), (copy.size,))
    for part, dtype in dtypes.items():
        if part in copy.strides:
            tensors[_PARTS[part]] = Span(dtype, (copy.size, copy.strides[part] // dtype.itemsize))
    # The widest dtype comes first, so that every tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda each: -each[1].dtype.itemsize))
    # The strings come last, so that no other tensor's offset depends on their length.
    if key_type == "string":
        size = len(copy.keys.data) if isinstance(copy.keys, StringKeys) else 0
        tensors[names.KEY_BYTES] = Span(np.dtype(np.uint8), (size,))
    metadata = TableMetadata(copy.name, copy.settings, copy.steps, copy.shard)
    return names.lay_out(tensors, {names.METADATA_KEY: metadata.to_json()})


def write_table(
    lease: Lease, copy: HostCopy, cancellation: Cancellation, *, sync_name: bool = True
) -> DataFile:
    """Write a table's file from a filled copy. `sync_name` is that of `Directory.creating`.

    This function calls the copy's `list_keys`, so the caller must not.
    """
    cancellation.check()
    directory, name = lease.directory, lease.name(f"-{copy.name}.safetensors")
    spans, checksums = _layout(copy)[1], {}

    def write_keys(start: int, data: Bytes, at: int) -> _Checksum:
        cancellation.check()
        return _write_at(directory, fd, start + at, data[at : at + CHUNK_BYTES])

    def write_rows(part: Part, rows: slice) -> _Checksum:
        cancellation.check()
        at = spans[_PARTS[part]].start + rows.start * copy.strides[part]
        return _write_at(directory, fd, at, flat_bytes(copy.read(part, rows)))

    with directory.operation(f"save table '{copy.name}'"):
        directory.require_space(sum(span.nbytes for span in spans.values()), f"table '{copy.name}'")
        with (
            directory.creating(name, sync_name=sync_name) as fd,
            overlapping(copy.list_keys, small=copy.is_small) as listed,
        ):
            if copy.has_gaps:
                listed.result()
            for part in copy.strides:
                work = functools.partial(write_rows, part)
                checksums[_PARTS[part]] = _in_chunks(work, copy.spans(part))
            listed.result()
            header, spans = _layout(copy)
            for tensor, keys in _key_tensors(copy).items():
                work = functools.partial(write_keys, spans[tensor].start, flat_bytes(keys))
                checksums[tensor] = _in_chunks(work, range(0, keys.nbytes, CHUNK_BYTES))
            checksums[_HEADER] = _write_at(directory, fd, 0, np.frombuffer(header, np.uint8))[0]
    return DataFile(name, len(header) + sum(span.nbytes for span in spans.values()), checksums)


def write_idle_table(
    lease: Lease,
    engine: _native.Engine,
    entry: TableEntry,
    cancellation: Cancellation = NOT_CANCELLED,
) -> DataFile:
    """Write the file of a table that no write can change, without buffering its rows."""
    copy = HostCopy(engine, entry, buffered=False)
    copy.fill(cancellation)
    return write_table(lease, copy, cancellation)


class _TableReader:
    """A `_TableReader` reads a table's file, and raises StorageError for any wrong checksum."""

    def __init__(
        self, directory: Directory, file: DataFile, fd: int, cancellation: Cancellation
    ) -> None:
        self._directory, self._file, self._fd = directory, file, fd
        self._cancellation = cancellation
        size = 8 + int.from_bytes(os.pread(fd, 8, 0), "little")
        header = os.pread(fd, min(size, 1 << 20), 0)
        self._check(_HEADER, 0, _native.crc32c(header))
        fields = json.loads(header[8:])
        encoded = fields.pop("__metadata__")[names.METADATA_KEY]
        self.metadata = TableMetadata.from_json(encoded, file.name)
        self.spans = {
            name: Span(names.DTYPES[each["dtype"]], each["shape"], size + each["data_offsets"][0])
            for name, each in fields.items()
        }

    def _check(self, part: str, start: int, checksum: int) -> None:
        if checksum != self._file.checksums[part]:
            how = f"the checksum of its {part}, from offset {start:,}, is wrong"
            raise self._directory.damaged(self._file.name, how)

    def _read(self, tensor: str, work: Callable[[int], _Checksum]) -> None:
        span = self.spans[tensor]
        self._check(tensor, span.start, _in_chunks(work, range(0, span.nbytes, CHUNK_BYTES)))

    def read_tensor(self, tensor: str) -> Bytes:
        span = self.spans[tensor]
        data = np.empty(span.nbytes, np.uint8)
        self._read(tensor, lambda at: _read_at(self._fd, span.start + at, data[at:][:CHUNK_BYTES]))
        return data

    def upload(self, part: Part, table: _native.Table) -> None:
        span, thread_local = self.spans[_PARTS[part]], threading.local()

        def work(at: int) -> _Checksum:
            self._cancellation.check()
            if not hasattr(thread_local, "buffer"):
                thread_local.buffer = np.empty(min(CHUNK_BYTES, span.nbytes), np.uint8)
            chunk = thread_local.buffer[: span.nbytes - at]
            read = _read_at(self._fd, span.start + at, chunk)
            table.upload(part, at, chunk)
            return read

        self._read(_PARTS[part], work)


def read_table(
    engine: _native.Engine,
    directory: Directory,
    file: DataFile,
    name: str,
    settings: Settings,
    cancellation: Cancellation,
) -> TableEntry:
    with directory.operation(f"read {file.name}"), directory.opened(file.name, os.O_RDONLY) as fd:
        reader = _TableReader(directory, file, fd, cancellation)
        entry = TableEntry.make(engine, name, settings, cancellation, to_fill=True)
        size = reader.spans[names.ROWS].shape[0]
        entry.table.reserve_capacity(size, names.STATE in reader.spans, cancellation.check)

        def read_keys() -> None:
            if names.KEYS in reader.spans:
                assign_slots(entry, reader.read_tensor(names.KEYS).view(INT64), cancellation)
            elif names.KEY_ENDS in reader.spans:
                ends = reader.read_tensor(names.KEY_ENDS).view(INT64)
                strings = StringKeys(reader.read_tensor(names.KEY_BYTES), ends)
                assign_slots(entry, strings, cancellation)

        with overlapping(read_keys, small=(file.size or 0) <= SMALL_BYTES) as keys:
            for part, tensor in _PARTS.items():
                if tensor in reader.spans:
                    reader.upload(part, entry.table)
            keys.result()
        entry.table.set_steps(reader.metadata.steps or 0)
    return entry


def write_model(lease: Lease, name: str, onnx: bytes) -> DataFile:
    directory, file = lease.directory, lease.name(f"-{name}.onnx")
    with directory.operation(f"save model '{name}'"):
        directory.require_space(len(onnx), f"model '{name}'")
        with directory.creating(file) as fd:
            checksum, size = _write_at(directory, fd, 0, np.frombuffer(onnx, np.uint8))
    return DataFile(file, size, {"onnx": checksum})


def write_ids(lease: Lease, records: NDArray[np.uint8]) -> DataFile:
    directory, file = lease.directory, lease.name(".ids")
    with directory.operation("save the ids of writes"), directory.creating(file) as fd:
        checksum, size = _write_at(directory, fd, 0, records)
    return DataFile(file, size, {"ids": checksum})


def read_whole(directory: Directory, file: DataFile) -> bytes:
    with directory.operation(f"read {file.name}"):
        data = directory.read(file.name)
    if [_native.crc32c(data)] != list(file.checksums.values()):
        raise directory.damaged(file.name, "its checksum is wrong")
    return data
