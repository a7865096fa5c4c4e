"""This module fills a draft's new table with rows as they arrive."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import Adam, InvalidRequest, RowwiseAdagrad
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows._common.optimizers import SGD
from hotrows._common.planning.plan import PUT, Plan
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import owners_of
from hotrows._common.strings import Strings
from hotrows_server._engine.array_references import describe
from hotrows_server._native import Engine
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import Part, StringKeys, assign_slots, flat_bytes

Keys = NDArray[Any] | Strings | None


class TableBuilder:
    """A `TableBuilder` adds rows to a new table as puts, so they are validated as any put is.

    On a shard, `size` counts the rows of all shards.
    """

    def __init__(
        self, engine: Engine, entry: TableEntry, size: int, steps: int, cancellation: Cancellation
    ) -> None:
        self.entry, self._engine, self._size = entry, engine, size
        self._cancellation = cancellation
        self._count = 0
        # For a dense table whose rows come with keys, this marks the ids that have arrived.
        self._seen: NDArray[np.bool_] | None = None
        self._shard, self._shards = engine.shard
        # Reserve four standard deviations above the mean, so that a shard's share of hashed keys
        # seldom outgrows the capacity.
        share = size // self._shards
        self._capacity = min(size, share + 4 * math.isqrt(share) + 1)
        entry.table.reserve_capacity(self._capacity, False, cancellation.check)
        entry.table.set_steps(steps)

    def _check(self, keys: Keys, rows: NDArray[Any]) -> None:
        settings = self.entry.settings
        if rows.shape[1:] != (settings.dim,):
            raise InvalidRequest(f"rows must be of shape (n, {settings.dim}), not {rows.shape}")
        if keys is None and settings.num_rows is None:
            raise InvalidRequest("the rows of a keyed table need keys")
        if keys is not None and keys.shape != rows.shape[:1]:
            raise InvalidRequest(f"{len(rows):,} rows came with keys of shape {keys.shape}")
        if self._count + len(rows) > self._size:
            raise InvalidRequest(f"more rows came than the {self._size:,} that were announced")

    def add(self, keys: Keys, rows: NDArray[Any], state: NDArray[Any] | None) -> int:
        """Add a chunk of rows, and return how many of its keys are repeats."""
        self._check(keys, rows)
        if state is not None:
            raise InvalidRequest("optimizer state came that was not announced")
        ids = keys
        if ids is None:
            ids = np.arange(self._count, self._count + len(rows)) * self._shards + self._shard
        table, num_rows = self.entry.table, self.entry.settings.num_rows
        before = table.counts()["size"]
        (put,), _ = describe([Plan(PUT, self.entry.name, ids, rows)])
        self._engine.put_in_draft(table, put)
        self._count += len(rows)
        if num_rows is None:
            return len(rows) - (table.counts()["size"] - before)
        if not isinstance(keys, np.ndarray):
            return 0
        if self._seen is None:
            self._seen = np.zeros(before, np.bool_)
        distinct = np.unique(keys) // self._shards
        new = np.count_nonzero(~self._seen[distinct])
        self._seen[distinct] = True
        return len(rows) - int(new)

    def finish(self, sent: int | None) -> None:
        """Check that all rows have arrived. On a shard, `sent` is the number sent to this shard."""
        if self._count != (size := self._size if sent is None else sent):
            raise InvalidRequest(f"{self._count:,} rows came, of {size:,} announced")


def _state_width(settings: Settings) -> int:
    if isinstance(settings.optimizer, SGD | RowwiseAdagrad):
        return int(isinstance(settings.optimizer, RowwiseAdagrad))
    return settings.dim * (2 if isinstance(settings.optimizer, Adam) else 1)


def _reject_where(bad: NDArray[np.bool_], what: str) -> None:
    if bad.any():
        position = int(bad.any(axis=1).argmax())
        raise InvalidRequest(f"{what} at position {position}", position=position)


class TableBuilderWithState(TableBuilder):
    """A `TableBuilderWithState` adds rows that come with optimizer state.

    A put cannot set state, so rows and state are copied straight to their slots, and the key index
    is built at the end.
    """

    def __init__(
        self, engine: Engine, entry: TableEntry, size: int, steps: int, cancellation: Cancellation
    ) -> None:
        super().__init__(engine, entry, size, steps, cancellation)
        settings = entry.settings
        if not _state_width(settings) or settings.dtype == "int8":
            raise InvalidRequest(
                f"a table of {settings.dtype} under {settings.optimizer} has no state"
            )
        if settings.num_rows not in (None, size):
            raise InvalidRequest(f"with state, all {settings.num_rows:,} rows must come")
        entry.table.reserve_capacity(self._capacity, True, cancellation.check)
        self._keys: list[NDArray[np.int64]] = []  # For string keys, these are the lengths.
        self._text = bytearray()

    def add(self, keys: Keys, rows: NDArray[Any], state: NDArray[Any] | None) -> int:
        self._check(keys, rows)
        settings, width = self.entry.settings, _state_width(self.entry.settings)
        if rows.dtype.name != settings.dtype:
            raise InvalidRequest(f"with state, rows must be {settings.dtype}, not {rows.dtype}")
        if state is None or state.dtype != FLOAT32 or state.shape != (len(rows), width):
            raise InvalidRequest(f"{settings.optimizer} needs {width} float32s of state a row")
        _reject_where(~np.isfinite(rows), "non-finite value")
        _reject_where(~np.isfinite(state), "non-finite optimizer state")
        _reject_where(state[:, -settings.dim :] < 0, "negative sum of squares in the state")
        if keys is not None:
            self._add_keys(keys)
        self._make_room(self._count + len(rows))
        for part, values in ((Part.ROWS, rows), (Part.STATE, state)):
            at = self._count * values.shape[1] * values.itemsize
            self.entry.table.upload(part, at, flat_bytes(values))
        self._count += len(rows)
        return 0

    def _make_room(self, count: int) -> None:
        table = self.entry.table
        if self.entry.settings.num_rows is not None:
            if count > (held := table.counts()["size"]):
                raise InvalidRequest(f"more rows came than the {held:,} that this shard holds")
        elif count > self._capacity:
            self._capacity = min(self._size, count + count // 8)
            table.use_slots(self._count)
            table.reserve_capacity(self._capacity, True, self._cancellation.check)

    def _add_keys(self, keys: NDArray[Any] | Strings) -> None:
        settings = self.entry.settings
        if settings.num_rows is not None:
            raise InvalidRequest("with state, a dense table's rows must come without keys")
        if isinstance(keys, Strings) != (settings.key_type == "string"):
            raise InvalidRequest(f"the keys must be of the table's key_type, {settings.key_type}")
        if self._shards > 1:
            owners = owners_of(keys, self._shards, dense=False)
            _reject_where(owners[:, None] != self._shard, "a key of another shard")
        if isinstance(keys, Strings):
            texts = keys.encoded()
            self._text += b"".join(texts)
            self._keys.append(np.array([len(text) for text in texts], INT64))
        else:
            self._keys.append(keys.view(INT64).copy())

    def finish(self, sent: int | None) -> None:
        super().finish(sent)
        if self._count < (held := self.entry.table.counts()["size"]):
            raise InvalidRequest(f"with state, all {held:,} of this shard's rows must come")
        if not self._keys:
            return
        keys = np.concatenate(self._keys)
        if self.entry.settings.key_type == "string":
            strings = StringKeys(np.frombuffer(self._text, np.uint8), keys.cumsum())
            assign_slots(self.entry, strings, self._cancellation)
            return
        ordered = np.sort(keys).view(self.entry.settings.key_type)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise InvalidRequest(f"key {repeated[0]} comes twice, each time with optimizer state")
        assign_slots(self.entry, keys, self._cancellation)
