"""This module lets long work on the Store stop once nobody wants its result."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from hotrows import Timeout, Unavailable

_POLL_SECONDS = 0.02


class Cancellation:
    """A `Cancellation` tells work to stop at a deadline, or when another thread asks it to.

    The work calls `check` between its steps. `deadline` is on `time.monotonic`. Setting `event` has
    the same effect as `cancel`.
    """

    def __init__(self, deadline: float = math.inf, event: threading.Event | None = None) -> None:
        self.deadline, self._event = deadline, event or threading.Event()

    def cancel(self) -> None:
        self._event.set()

    def check(self) -> None:
        if self._event.is_set():
            raise Unavailable("the server is stopping, or the call was cancelled")
        if time.monotonic() >= self.deadline:
            raise Timeout("the call did not finish in time; allow a longer timeout")

    def seconds_left(self) -> float:
        self.check()
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def holding(self, lock: "threading.RLock") -> Iterator[None]:
        """Hold a lock during the body, unless the work is cancelled before it gets the lock."""
        while not lock.acquire(timeout=_POLL_SECONDS):
            self.check()
        try:
            self.check()
            yield
        finally:
            lock.release()


NOT_CANCELLED = Cancellation()  # This is for work that always runs to its end.
