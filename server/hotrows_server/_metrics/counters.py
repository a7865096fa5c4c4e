"""This module counts and times the requests that one process handles."""

import functools
from collections.abc import Callable, MutableSequence
from typing import Any

import hotrows
from hotrows._common.errors import ERRORS
from hotrows._wire import rpcs
from hotrows_server._metrics.families import HISTOGRAM_CELLS, DurationHistogram
from hotrows_server._native import OP_LABELS

# The labels "read" and "write" are for requests that have ops of several kinds, or that were
# rejected before their kind was known.
_RPC_LABELS = [rpc.label for rpc in rpcs.RPCS.values() if rpc is not rpcs.STREAM]
OPS = tuple(dict.fromkeys([*OP_LABELS, *_RPC_LABELS]))
KINDS = ("read", "write")
STATUSES = {name: cls._status for name, cls in ERRORS.items()} | {"Cancelled": "CANCELLED"}
DISCONNECTS = ("slow", "stalled", "malformed")
_COUNTS = {name: at for at, name in enumerate((*STATUSES, *DISCONNECTS, "streams"))}

COUNTERS_BYTES = 8 * (HISTOGRAM_CELLS * (len(OPS) + len(KINDS)) + len(_COUNTS))


class RequestCounters:
    """A `RequestCounters` holds one process's request metrics. Only one thread may update it.

    A worker passes `memory` that it shares with the owner. A scrape therefore sees the worker's
    latest counts, and the counts survive the worker's death.
    """

    def __init__(self, memory: memoryview | None = None) -> None:
        rest: Any = [0.0] * (COUNTERS_BYTES // 8) if memory is None else memory.cast("d")

        def take(count: int) -> MutableSequence[float]:
            nonlocal rest
            taken, rest = rest[:count], rest[count:]
            return taken  # type: ignore[no-any-return]

        self.durations = {op: DurationHistogram(take(HISTOGRAM_CELLS)) for op in OPS}
        self.sends = {kind: DurationHistogram(take(HISTOGRAM_CELLS)) for kind in KINDS}
        self._counts = take(len(_COUNTS))
        self.observe = {op: each.observe for op, each in self.durations.items()}
        # This list is indexed by whether the request is a write.
        self.observe_send = [each.observe for each in self.sends.values()]
        self.set_streams: Callable[[float], None] = functools.partial(
            self._counts.__setitem__, _COUNTS["streams"]
        )

    def count(self, name: str) -> float:
        """Return the count for an error's name, for a reason to disconnect, or for "streams"."""
        return self._counts[_COUNTS[name]]

    def count_error(self, error: hotrows.Error) -> None:
        self._counts[_COUNTS[type(error).__name__]] += 1

    def count_cancelled(self) -> None:
        self._counts[_COUNTS["Cancelled"]] += 1

    def count_disconnects(self, reason: str, clients: int) -> None:
        self._counts[_COUNTS[reason]] += clients
