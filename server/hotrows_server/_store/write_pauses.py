"""This module has the two ways to make writes wait: for all tables, or for some.

Reads continue in either case.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator

from hotrows_server import _native
from hotrows_server._store.entry import TableEntry


@contextlib.contextmanager
def write_barrier(engine: _native.Engine, timeout: float = math.inf) -> Iterator[int]:
    """Keep all later writes waiting, and yield the version once the running ones have applied."""
    version = engine.begin_write_barrier(timeout)
    try:
        yield version
    finally:
        engine.end_write_barrier()


class FrozenTables(contextlib.AbstractContextManager["FrozenTables"]):
    """A `FrozenTables` keeps the writes to some tables in the queue, while others overtake them.

    A write that is already running still applies. So a table stops changing only after the engine's
    `wait_for_frozen`, or at once if it is frozen under a write barrier. The end of the `with` block
    thaws every table.
    """

    def __init__(self) -> None:
        self._entries: set[TableEntry] = set()

    def freeze(self, entries: Iterable[TableEntry]) -> None:
        for entry in set(entries) - self._entries:
            entry.table.freeze(True)
            self._entries.add(entry)

    def thaw(self, entry: TableEntry) -> None:
        self._entries.remove(entry)
        entry.table.freeze(False)

    def __exit__(self, *_: object) -> None:
        for entry in list(self._entries):
            self.thaw(entry)


@contextlib.contextmanager
def frozen(
    engine: _native.Engine, entries: Collection[TableEntry], timeout: float = math.inf
) -> Iterator[int]:
    """Keep these tables unchanged during the body, and yield a version that they have reached."""
    with FrozenTables() as tables:
        tables.freeze(entries)
        yield engine.wait_for_frozen([entry.table for entry in entries], timeout)
