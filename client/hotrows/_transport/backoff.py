"""Keeps a client that the server has refused from making things worse."""

import time

from hotrows._common.errors import Overloaded

_SECONDS = 0.25
_MIN_LIMIT = 8


class Throttled(Exception):
    """A call was not sent, because of the server's last refusal."""

    def __init__(self, refusal: Overloaded) -> None:
        self.refusal = refusal


class Backoff:
    """Refusing a small request costs a server as much as answering it.

    So for a moment after a refusal, a client with many calls under way keeps to as many as that.
    Calls that wait for a stream count towards it, or they would be a queue without a limit, which
    goes on loading the server long after its callers have stopped.
    """

    def __init__(self) -> None:
        self.under_way: set[object] = set()
        self.waiting: set[object] = set()
        self._limit, self._until = 0, 0.0
        self._refusal: Overloaded | None = None

    def refused(self, refusal: Overloaded) -> Overloaded:
        """Note that the server refused one of those under way, and return what it said."""
        self._limit = max(_MIN_LIMIT, len(self.under_way) - 1)
        # A copy has no traceback, which would keep the call's arrays.
        self._until, self._refusal = time.monotonic() + _SECONDS, refusal._with()
        return self._refusal

    def refusal(self) -> Overloaded | None:
        """Return why another call is not to be sent, if it is not."""
        if not self._limit or len(self.under_way) + len(self.waiting) < self._limit:
            return None
        return self._refusal if time.monotonic() < self._until else None

    def check(self) -> None:
        if (refusal := self.refusal()) is not None:
            raise Throttled(refusal)
