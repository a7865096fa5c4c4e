"""This module enforces the deadline of each request on a blocking stream."""

import math
import threading
import time
from collections.abc import Callable

from hotrows._wire.grpc_calls import time_left


class Watchdog:
    """A `Watchdog` has a thread that cancels blocked calls at their deadlines.

    gRPC itself has only one deadline for a whole stream. On a busy client the thread wakes about
    once in each timeout period, and not once for each call.
    """

    def __init__(self) -> None:
        self._deadlines: dict[Callable[[], object], float] = {}
        self._wakes_at = math.inf
        self._wake = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, name="hotrows-deadlines", daemon=True).start()

    def watch(self, cancel: Callable[[], object], deadline: float) -> None:
        self._deadlines[cancel] = deadline
        if deadline < self._wakes_at:
            self._wake.set()

    def forget(self, cancel: Callable[[], object]) -> None:
        """Stop watching. Past the deadline, `cancel` may still be called."""
        self._deadlines.pop(cancel, None)

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        while True:
            self._wake.clear()
            if self._stopped:
                return
            # A deadline that is added during the scan must wake the thread again.
            self._wakes_at = math.inf
            now, soonest = time.monotonic(), math.inf
            for cancel, deadline in self._deadlines.copy().items():
                if deadline <= now:
                    self.forget(cancel)
                    cancel()
                else:
                    soonest = min(soonest, deadline)
            self._wakes_at = soonest
            self._wake.wait(time_left(soonest))
