"""Keeps track of which server an address leads to, so as to notice when it leads to several."""

import threading


class KnownServers:
    """Each run of a server has a name, its instance, which comes in the headers of its streams.

    A restart replaces one instance with another for good. So if an instance answers again after
    another has, both are running, and the address is sharing calls out between them.
    """

    def __init__(self) -> None:
        self.current: str | None = None
        """The instance that may be used without a check, if there is one."""
        self.alternating = False
        self._former: set[str] = set()
        self._lock = threading.Lock()

    def adopt(self, instance: str) -> bool:
        """Make an instance the current one. Return False instead if another has followed it."""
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
