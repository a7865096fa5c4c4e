"""What the handlers of one process count."""

import functools
from collections.abc import Callable, MutableSequence
from typing import Any

import hotrows
from hotrows._common.errors import ERRORS
from hotrows._wire import rpcs
from hotrows_server._metrics.histograms import HISTOGRAM_CELLS, DurationHistogram
from hotrows_server._native import OP_LABELS

# "read" and "write" are requests with ops of several kinds, or refused before their kind was known.
_RPC_LABELS = [rpc.label for rpc in rpcs.RPCS.values() if rpc is not rpcs.STREAM]
OPS = tuple(dict.fromkeys([*OP_LABELS, *_RPC_LABELS]))
KINDS = ("read", "write")
STATUSES = {name: cls._status for name, cls in ERRORS.items()} | {"Cancelled": "CANCELLED"}
DISCONNECTS = ("slow", "stalled", "malformed")
_COUNTS = {name: at for at, name in enumerate((*STATUSES, *DISCONNECTS, "streams"))}

COUNTERS_BYTES = 8 * (HISTOGRAM_CELLS * (len(OPS) + len(KINDS)) + len(_COUNTS))


class RequestCounters:
    """For one thread to fill.

    A worker's is in `memory` that it shares with the owner, so a scrape has all that it has
    counted, and that outlives it.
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
        self.observe_send = [each.observe for each in self.sends.values()]  # By `writes`.
        self.set_streams: Callable[[float], None] = functools.partial(
            self._counts.__setitem__, _COUNTS["streams"]
        )

    def count(self, name: str) -> float:
        """Return that of an error, of a reason to disconnect, or of "streams"."""
        return self._counts[_COUNTS[name]]

    def count_error(self, error: hotrows.Error) -> None:
        self._counts[_COUNTS[type(error).__name__]] += 1

    def count_cancelled(self) -> None:
        self._counts[_COUNTS["Cancelled"]] += 1

    def count_disconnects(self, reason: str, clients: int) -> None:
        self._counts[_COUNTS[reason]] += clients
