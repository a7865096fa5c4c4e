"""This module enforces the deadlines of successive calls on an event loop."""

import asyncio
import math
import time
from collections.abc import Callable

from hotrows._wire.grpc_calls import time_left


class DeadlineTimer:
    """A `DeadlineTimer` runs a callback when the deadline of the current call passes.

    Scheduling a timer for each call would cost as much as a lookup. This class instead keeps one
    timer, and reschedules it when it fires early, which happens about once in each timeout period.
    """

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

    def clear(self) -> None:
        self._callback = None

    def stop(self) -> None:
        """Cancel the event loop's timer."""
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
