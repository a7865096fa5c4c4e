"""This module copies a table to host memory as of one version, for a snapshot, scan or release."""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows import OutOfMemory
from hotrows._common.formatting import format_bytes
from hotrows_server import _native
from hotrows_server._store.cancellation import NOT_CANCELLED, Cancellation
from hotrows_server._store.entry import TableEntry

Bytes = NDArray[np.uint8]
CHUNK_BYTES = 8 << 20
SMALL_BYTES = 1 << 20  # A table of up to this size is not worth starting a thread for.
# A copy checks for cancellation after this much. Each check waits for the GIL while writes wait.
_FILL_BYTES = 64 << 20


class Part(enum.IntEnum):
    """A `Part` is one of a table's arrays. The values match native/engine/table_transfer.h."""

    ROWS = 0
    STATE = 1
    INDEX = 2


class StringKeys(NamedTuple):
    """A `StringKeys` holds string keys as concatenated UTF-8, with the end offset of each key."""

    data: Bytes
    ends: NDArray[np.int64]

    def encoded(self, span: slice) -> Iterator[memoryview]:
        """Return the UTF-8 of each key in a slice of the keys."""
        data = self.data.data
        bounds = [int(self.ends[span.start - 1]) if span.start else 0, *self.ends[span].tolist()]
        return (data[start:end] for start, end in itertools.pairwise(bounds))


StoredKeys = NDArray[np.int64] | StringKeys


def flat_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def assign_slots(
    entry: TableEntry, keys: StoredKeys, cancellation: Cancellation = NOT_CANCELLED
) -> None:
    """Give the first slots of an empty table to these keys, in order."""
    if isinstance(keys, StringKeys):
        entry.table.insert_strings(*keys, cancellation.check)
    else:
        entry.table.insert_keys(keys, cancellation.check)


class HostCopy:
    """A `HostCopy` is a copy of a table in host memory.

    It is used in four steps: construct it, `fill` it while no write can change the table, call
    `list_keys`, and then `read` it. Only `fill` delays writes, because pinned memory is allocated
    before it and the keys are extracted after it.

    A copy that is not `buffered` holds only the key index, and reads rows from the table itself,
    which must then stay unchanged. A copy also stops being `buffered` if the host lacks memory for
    the rows.
    """

    def __init__(
        self,
        engine: _native.Engine,
        entry: TableEntry,
        *,
        state: bool = True,
        buffered: bool = True,
    ) -> None:
        self.name, self.settings = entry.name, entry.settings
        self._engine, self._table = engine, entry.table
        self.shard = "{}/{}".format(*engine.shard) if engine.shard[1] > 1 else None
        self._wants_state, self.buffered = state, buffered
        self._buffers: dict[Part, Bytes] = {}
        self._keeps_erased_strings = False
        self.strides: dict[Part, int] = {}
        self.steps = self.size = self._slots_used = 0
        self.keys: StoredKeys | None = None
        # The slot of each key, in the order of `keys`.
        self._slots: NDArray[np.uint32] | None = None
        counts = entry.table.counts()
        self._make_room(Part.INDEX, counts["index_bytes"])
        self._make_room(Part.ROWS, counts["row_bytes"])
        self._make_room(Part.STATE, counts["state_bytes"] * state)

    def _make_room(self, part: Part, size: int) -> None:
        enough = part in self._buffers and len(self._buffers[part]) >= size
        if enough or not (self.buffered or part is Part.INDEX):
            return
        self._buffers.pop(part, None)
        if (block := self._engine.host_array(size) if size else np.empty(0, np.uint8)) is not None:
            self._buffers[part] = block
        elif part is Part.INDEX:
            raise self.out_of_memory()
        else:
            self.buffered, self._buffers = False, {Part.INDEX: self._buffers[Part.INDEX]}

    def out_of_memory(self) -> OutOfMemory:
        size = TableEntry(self.name, self.settings, self._table).nbytes()
        return OutOfMemory(
            f"the host has no room for a copy of table '{self.name}' ({format_bytes(size)}); free "
            "some of its memory"
        )

    def fill(self, cancellation: Cancellation = NOT_CANCELLED) -> None:
        """Copy the table. No write may change it meanwhile."""
        cancellation.check()
        self._measure()
        for at in range(0, max(map(len, self._buffers.values())), _FILL_BYTES):
            pieces = [
                (self._table, int(part), at, buffer[at : at + _FILL_BYTES])
                for part, buffer in self._buffers.items()
                if at < len(buffer)
            ]
            self._engine.download(pieces, cancellation.seconds_left())

    def _measure(self) -> None:
        """Record the table's current size, and fit the buffers to it."""
        extent, counts = self._table.extent(), self._table.counts()
        self.steps, self.size, self._slots_used = counts["steps"], counts["size"], extent["slots"]
        self.strides = {Part.ROWS: extent["row_stride"]}
        if self._wants_state and extent["state_stride"]:
            self.strides[Part.STATE] = extent["state_stride"]
        sizes = {part: stride * self._slots_used for part, stride in self.strides.items()}
        sizes[Part.INDEX] = extent["index_bytes"]
        for part, size in sizes.items():
            self._make_room(part, size)  # The table may have grown since this copy was constructed.
        self._buffers = {p: copy[: sizes[p]] for p, copy in self._buffers.items() if p in sizes}
        if self.settings.key_type == "string":
            self._table.keep_erased_strings(True)
            self._keeps_erased_strings = True

    @property
    def is_small(self) -> bool:
        return self._slots_used * sum(self.strides.values()) <= SMALL_BYTES

    @property
    def has_gaps(self) -> bool:
        """Whether some slots are free. Without gaps, rows can be read before `list_keys`."""
        return self.size < self._slots_used

    def list_keys(self, *, sort: bool = False) -> None:
        """Extract `keys` from the copied index, in the order of their slots or else sorted."""
        if self.settings.num_rows is None:
            keys, slots = _native.keys_in(self._buffers.pop(Part.INDEX), self._slots_used)
            if self.settings.key_type == "string":
                data, ends, order = self._table.strings_of(keys, sort)
                self.keys, self._slots = StringKeys(data, ends), slots[order] if sort else slots
            elif sort:
                ascending = keys.view(self.settings.key_type).argsort()
                self.keys, self._slots = keys[ascending], slots[ascending]
            else:
                self.keys, self._slots = keys, slots if self.has_gaps else None
        self._stop_keeping_erased_strings()
        if self.buffered:
            # Otherwise the copy would keep a dropped or replaced table's memory allocated.
            del self._table

    def _stop_keeping_erased_strings(self) -> None:
        if self._keeps_erased_strings:
            self._keeps_erased_strings = False
            self._table.keep_erased_strings(False)

    def __del__(self) -> None:
        self._stop_keeping_erased_strings()

    def spans(self, part: Part) -> list[slice]:
        """Split the rows into slices of about `CHUNK_BYTES` each."""
        step = max(1, CHUNK_BYTES // self.strides[part])
        return [slice(at, min(at + step, self.size)) for at in range(0, self.size, step)]

    def read(self, part: Part, span: slice) -> Bytes:
        """Return these rows as they are stored, in a byte array of shape [rows, stride]."""
        stride = self.strides[part]
        picked = span if self._slots is None else self._slots[span]
        if self.buffered:
            return self._buffers[part].reshape(-1, stride)[picked]
        if isinstance(picked, slice):
            return self._download(part, span.start, span.stop)
        # Deletes may have left the slots far apart.
        step = max(1, CHUNK_BYTES // stride)
        runs = np.split(picked, np.flatnonzero(np.diff(picked // step)) + 1)
        return np.concatenate(
            [self._download(part, int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs]
        )

    def _download(self, part: Part, start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, self.strides[part]), np.uint8)
        copy = self._table, part, start * self.strides[part], flat_bytes(rows)
        self._engine.download([copy], math.inf)
        return rows

    def restore(self, cancellation: Cancellation) -> TableEntry:
        """Return a new table with these contents."""
        entry = TableEntry.make(self._engine, self.name, self.settings, cancellation, to_fill=True)
        entry.table.reserve_capacity(self.size, Part.STATE in self.strides, cancellation.check)
        for part, stride in self.strides.items():
            for span in self.spans(part):
                cancellation.check()
                entry.table.upload(part, span.start * stride, flat_bytes(self.read(part, span)))
        if self.keys is not None:
            assign_slots(entry, self.keys, cancellation)
        entry.table.set_steps(self.steps)
        return entry
