"""This module runs `hotrows serve` with metrics that SIGUSR1 turns off and on again.

The signal toggles the timing of requests and the reading of NVML. The `metrics` benchmark sends it.
"""

import signal
import sys
import time
from typing import Any

from hotrows_server._cli import main as cli
from hotrows_server._metrics import Metrics
from hotrows_server._metrics.gpu import GpuCollector
from hotrows_server._store import Store

_start = Metrics.__init__


def start(self: Metrics, store: Store) -> None:
    _start(self, store)
    nothing = type  # Calling `type` is the cheapest available no-op.
    other: list[Any] = [dict.fromkeys(self.observe, nothing), [nothing] * 2, lambda _: None]

    def switch(*_: object) -> None:
        now = [self.observe, self.observe_send, GpuCollector._sample]
        self.observe, self.observe_send = other[:2]
        setattr(GpuCollector, "_sample", other[2])  # noqa: B010 (mypy rejects the plain form)
        other[:] = now
        requests = sum(store.engine.stats(writes)["batch_requests"][2] for writes in (False, True))
        print("switched", time.monotonic(), requests, file=sys.stderr, flush=True)

    signal.signal(signal.SIGUSR1, switch)


if __name__ == "__main__":
    setattr(Metrics, "__init__", start)  # noqa: B010
    cli.main()
