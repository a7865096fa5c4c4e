"""This module keeps rows in temporary files between reading old shards and writing new ones."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import INT64
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import hashes, owners_of
from hotrows_server import _native
from hotrows_server._store.disk.permissions import open_private
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import (
    CHUNK_BYTES,
    HostCopy,
    Part,
    StringKeys,
    assign_slots,
    flat_bytes,
)


class Spill:
    """A `Spill` collects one table's rows for one new shard, in files on that shard's disk."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self.count = 0
        self._strides: dict[Part, int] = {}

    def _path(self, what: str) -> Path:
        return self._stem.with_suffix(f".{what}")

    def _append(self, what: str, data: NDArray[Any] | bytes) -> None:
        with open(self._path(what), "ab", opener=open_private) as file:
            file.write(data if isinstance(data, bytes) else flat_bytes(data).data)

    def add(self, keys: NDArray[Any] | list[bytes], parts: dict[Part, NDArray[np.uint8]]) -> None:
        for part, rows in parts.items():
            self._strides[part] = rows.shape[1]
            # Rows from a shard that had no optimizer state are padded with zeros, which means the
            # same.
            with open(self._path(part.name), "ab", opener=open_private) as file:
                file.truncate(self.count * rows.shape[1])
            self._append(part.name, rows)
        if isinstance(keys, list):
            self._append("text", b"".join(keys))
            keys = np.array([len(key) for key in keys], INT64)
        self._append("keys", keys)
        self.count += len(keys)

    def build(self, engine: _native.Engine, name: str, settings: Settings) -> TableEntry:
        entry = TableEntry.make(engine, name, settings, to_fill=True)
        entry.table.reserve_capacity(self.count, Part.STATE in self._strides)
        if not self.count:
            return entry
        keys = np.fromfile(self._path("keys"), INT64)
        for part, stride in self._strides.items():
            rows = np.zeros((self.count, stride), np.uint8)
            step = max(1, CHUNK_BYTES // stride)
            with self._path(part.name).open("rb") as file:
                for at in range(0, self.count, step):
                    chunk = np.frombuffer(file.read(step * stride), np.uint8).reshape(-1, stride)
                    span = slice(at, at + len(chunk))
                    slots = span if settings.num_rows is None else keys[span] // engine.shard[1]
                    rows[slots] = chunk
            entry.table.upload(part, 0, flat_bytes(rows))
            del rows
            self._path(part.name).unlink()
        if settings.key_type == "string":
            text = np.fromfile(self._path("text"), np.uint8)
            assign_slots(entry, StringKeys(text, keys.cumsum()))
        elif settings.num_rows is None:
            assign_slots(entry, keys)
        return entry


def _keys(copy: HostCopy, span: slice, shard: tuple[int, int]) -> NDArray[Any] | list[bytes]:
    if copy.keys is None:
        index, count = shard
        ids: NDArray[Any] = np.arange(span.start, span.stop, dtype=INT64) * count + index
        return ids
    if not isinstance(copy.keys, StringKeys):
        return copy.keys[span]
    return [bytes(key) for key in copy.keys.encoded(span)]


def distribute_rows(copy: HostCopy, shard: tuple[int, int], spills: list[Spill]) -> None:
    """Append each row of an old shard's table to the spill of the new shard that owns its key."""
    for span in copy.spans(Part.ROWS):
        keys = _keys(copy, span, shard)
        parts = {part: copy.read(part, span) for part in copy.strides}
        bits = hashes(keys) if isinstance(keys, list) else keys
        owners = owners_of(bits, len(spills), dense=copy.keys is None)
        for index, spill in enumerate(spills):
            at = np.flatnonzero(owners == index)
            own = [keys[each] for each in at.tolist()] if isinstance(keys, list) else keys[at]
            spill.add(own, {part: rows[at] for part, rows in parts.items()})
