"""This module logs and counts the requests that took longer than --slow-request-seconds."""

import asyncio
import logging
from collections.abc import Iterator
from typing import NoReturn

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from hotrows_server._metrics.families import counter_family
from hotrows_server._native import OP_LABELS, Scheduler

_log = logging.getLogger("hotrows")

# The Scheduler keeps ten descriptions at a time, so this interval bounds the log's rate.
_LOG_EVERY = 1.0  # Seconds.


class SlowRequestReporter(Collector):
    """A `SlowRequestReporter` passes the Scheduler's slow requests to the log and the metrics."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        yield counter_family(
            "hotrows_slow_requests",
            "Requests that took longer than --slow-request-seconds.",
            "op",
            dict(zip(OP_LABELS, self._scheduler.slow_request_counts(), strict=True)),
        )

    def flush(self) -> None:
        descriptions, left_out = self._scheduler.take_slow_requests()
        for description in descriptions:
            _log.warning("slow request: %s", description)
        if left_out:
            _log.warning("slow requests that were counted but not logged: %d", left_out)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LOG_EVERY)
            self.flush()
