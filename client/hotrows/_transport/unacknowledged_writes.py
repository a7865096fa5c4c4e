"""Writes that were sent and not answered, and so may have applied."""

import threading

from hotrows._wire.requests import FirstAttempt

_MOST = 4096


class UnacknowledgedWrites:
    """By write id, so that a caller's own retry is as safe as the SDK's."""

    def __init__(self) -> None:
        self._open: dict[str, FirstAttempt] = {}
        self._changing = threading.Lock()

    def get(self, write_id: str) -> FirstAttempt | None:
        return self._open.get(write_id)

    def set(self, write_id: str, doubt: FirstAttempt | None) -> None:
        if doubt is None and write_id not in self._open:
            return
        with self._changing:
            self._open.pop(write_id, None)
            if doubt is not None:
                self._open[write_id] = doubt
            if len(self._open) > _MOST:
                del self._open[next(iter(self._open))]
