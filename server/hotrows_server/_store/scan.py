"""This module copies a table for the Scan RPC, and splits the copy into chunks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk, ScanHeader
from hotrows._common.dtypes import FLOATS, float_code
from hotrows._common.strings import MAX_KEY_BYTES
from hotrows._common.table_file import int8_values
from hotrows_server._native import Stale
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.host_copy import HostCopy, Part, StringKeys
from hotrows_server._store.write_pauses import frozen

# The event loop encodes and sends a chunk without a pause, so a larger one would delay other calls.
_CHUNK_BYTES = 512 << 10


class TableCopy:
    """A `TableCopy` is one version of a table, ready to be sent in chunks.

    Its keys are sorted, so the result does not depend on which slot each key has.
    """

    def __init__(
        self, catalog: Catalog, name: str, state: bool, cancellation: Cancellation
    ) -> None:
        engine, entry = catalog.engine, catalog.entry(name)
        self._settings = entry.settings
        self._copy = copy = HostCopy(engine, entry, state=state)
        with frozen(engine, [entry], cancellation.seconds_left()) as version:
            if catalog.entry(name) is not entry:
                raise Stale
            copy.fill(cancellation)
        if not copy.buffered:
            raise copy.out_of_memory()
        copy.list_keys(sort=True)
        self.header = ScanHeader(version, copy.size, entry.settings, copy.steps, entry.table.stamp)

    def close(self) -> None:
        """Free the copy, which can take a while. No chunk may be in use."""
        del self._copy

    def chunks(self) -> Iterator[Chunk]:
        """Yield at least one chunk, so that an empty table still reports its dim and key type."""
        copy = self._copy
        key_bytes = MAX_KEY_BYTES if self._settings.key_type == "string" else 8
        state_bytes = copy.strides.get(Part.STATE, 0)
        step = _CHUNK_BYTES // (4 * self._settings.dim + key_bytes + state_bytes)
        for at in range(0, max(copy.size, 1), step):
            span = slice(at, at + step)
            state = copy.read(Part.STATE, span).view(np.float32) if state_bytes else None
            yield Chunk(self._keys_in(span), self._values(copy.read(Part.ROWS, span)), state)

    def _keys_in(self, span: slice) -> NDArray[Any] | None:
        keys = self._copy.keys
        if not isinstance(keys, StringKeys):
            return None if keys is None else keys[span].view(self._settings.key_type)
        return np.array([str(key, "utf-8") for key in keys.encoded(span)], object)

    def _values(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        if self._settings.dtype != "int8":
            return stored.view(FLOATS[float_code(self._settings.dtype)])
        return int8_values(stored, self._settings.dim)
