"""This module detects an address that leads to several servers."""

import threading


class KnownServers:
    """`KnownServers` records which servers have answered at one address.

    Each run of a server has a name, called its instance, which it sends in the headers of a stream.
    A restart replaces the instance permanently. So if an instance answers again after a different
    instance has answered, both are running and a balancer is distributing calls between them.
    """

    def __init__(self) -> None:
        self.current: str | None = None
        """The instance that may be used without a check, if there is one."""
        self.alternating = False
        self._former: set[str] = set()
        self._last_reached, self._streak = "", 0
        self._lock = threading.Lock()

    def record_stream(self, instance: str) -> int:
        """Record that a new stream reached an instance, and return how many in a row have."""
        with self._lock:
            self._streak = self._streak + 1 if instance == self._last_reached else 1
            self._last_reached = instance
            return self._streak

    def adopt(self, instance: str) -> bool:
        """Make an instance current. Return False if it was superseded or servers alternate."""
        with self._lock:
            if self.alternating or instance in self._former:
                return False
            if self.current not in (None, instance):
                self._former.add(self.current)
            self.current = instance
            return True

    def supersede(self, instance: str) -> None:
        """Note that some other server has answered since this instance did."""
        with self._lock:
            self._former.add(instance)
            if self.current == instance:
                self.current = None

    def note_alternation(self) -> None:
        with self._lock:
            if self.current is not None:
                self._former.add(self.current)
            self.current, self.alternating = None, True

    def end_alternation(self, instance: str) -> None:
        with self._lock:
            self._former.discard(instance)
            self.alternating = False
