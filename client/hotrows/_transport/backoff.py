"""This module limits a client's concurrency after the server has reported an overload."""

import time

from hotrows._common.errors import Overloaded

_BACKOFF_SECONDS = 0.25  # The cap lasts this long.
_MIN_LIMIT = 8  # The cap is never lower than this.


class Throttled(Exception):
    """A `Throttled` says that a call was not sent, because the server was just overloaded."""

    def __init__(self, rejection: Overloaded) -> None:
        self.rejection = rejection


class Backoff:
    """A `Backoff` caps the number of calls for a moment after an Overloaded error.

    Rejecting a small request costs the server as much as answering it, so the client rejects
    further calls itself. The cap is the number of other calls that were in flight at the time of
    the error. Calls that wait for a stream count too. Otherwise they would form an unbounded queue,
    which would keep loading the server long after the callers had stopped.
    """

    def __init__(self) -> None:
        self.in_flight: set[object] = set()
        self.waiting: set[object] = set()
        self._limit, self._until = 0, 0.0
        self._rejection: Overloaded | None = None

    def rejected(self, rejection: Overloaded) -> Overloaded:
        """Record that the server rejected a call in flight, and return a copy of the error."""
        self._limit = max(_MIN_LIMIT, len(self.in_flight) - 1)
        # Keep a copy, because the original's traceback would keep the call's arrays alive.
        self._until, self._rejection = time.monotonic() + _BACKOFF_SECONDS, rejection._with()
        return self._rejection

    def rejection(self) -> Overloaded | None:
        """Return the error to raise instead of sending another call, or None to send it."""
        if not self._limit or len(self.in_flight) + len(self.waiting) < self._limit:
            return None
        return self._rejection if time.monotonic() < self._until else None

    def check(self) -> None:
        if (rejection := self.rejection()) is not None:
            raise Throttled(rejection)
