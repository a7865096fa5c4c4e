"""Deadlines on an event loop, for something that is used again and again."""

import asyncio
import math
import time
from collections.abc import Callable

from hotrows._wire.grpc_calls import time_left


class DeadlineTimer:
    """Its timer is set about once a timeout. A timer for each call costs as much as a lookup."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._wakes_at = math.inf
        self._callback: Callable[[], object] | None = None

    def set(self, deadline: float, callback: Callable[[], object]) -> None:
        self._deadline, self._callback = deadline, callback
        if deadline < self._wakes_at:
            self.stop()
            if (left := time_left(deadline)) is not None:
                self._timer, self._wakes_at = self._loop.call_later(left, self._wake), deadline

    def clear(self) -> bool:
        """Return whether it has rung."""
        fired, self._callback = self._callback is None, None
        return fired

    def stop(self) -> None:
        """For when it is to be used no more."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._wakes_at = None, math.inf

    def _wake(self) -> None:
        self.stop()
        if (callback := self._callback) is None:
            return
        if time.monotonic() < self._deadline:
            return self.set(self._deadline, callback)
        self._callback = None
        callback()
