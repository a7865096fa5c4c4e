"""This module exports the engine's counters. They are read at a scrape, at no cost to requests."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

import hotrows
from hotrows_server._metrics.families import histogram_family
from hotrows_server._store import Store

_EXECUTOR_HISTOGRAMS = {
    "queue_seconds": (
        "hotrows_queue_wait_seconds",
        "Time from a request's submission to its batch.",
    ),
    "batch_requests": ("hotrows_batch_requests", "Requests that ran together in one batch."),
    "device_seconds": ("hotrows_gpu_seconds", "Time from a batch's launch to its end."),
}


class EngineCollector(Collector):
    """An `EngineCollector` reports the metrics of the Executor, the queue and memory."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        yield from self._executor()
        engine = self._store.engine
        about = {
            "version": hotrows.__version__,
            "device": engine.device,
            "device_name": engine.device_name,
        }
        yield InfoMetricFamily("hotrows", "The version of hotrows, and its device.", about)
        yield GaugeMetricFamily(
            "hotrows_queue_requests", "Requests queued or running.", engine.queued
        )
        yield GaugeMetricFamily(
            "hotrows_queue_bytes",
            "Memory that requests and unsent replies hold.",
            engine.queue_load[1],
        )
        yield GaugeMetricFamily(
            "hotrows_staging_bytes",
            "Host memory that holds requests and replies, or is kept for later ones.",
            engine.staging_bytes,
        )
        requests, size = engine.queue_limit
        yield GaugeMetricFamily(
            "hotrows_queue_limit_requests", "Most requests that the queue holds.", requests
        )
        yield GaugeMetricFamily(
            "hotrows_queue_limit_bytes", "Most bytes that the queue holds.", size
        )
        yield CounterMetricFamily(
            "hotrows_repeated_writes",
            "Retries of writes that had already been applied.",
            engine.repeated_writes,
        )
        try:
            free, total = engine.memory()
        # If the GPU has failed, the scrape must still return the other metrics.
        except hotrows.Unavailable:
            return
        yield GaugeMetricFamily(
            "hotrows_device_memory_free_bytes", "Free device memory, within --memory.", free
        )
        yield GaugeMetricFamily(
            "hotrows_device_memory_total_bytes",
            "Total device memory, or --memory if it is set.",
            total,
        )

    def _executor(self) -> Iterator[Metric]:
        stats = {"read": self._store.engine.stats(False), "write": self._store.engine.stats(True)}
        for key, (name, description) in _EXECUTOR_HISTOGRAMS.items():
            series = {kind: histograms[key] for kind, histograms in stats.items()}
            yield histogram_family(name, description, "kind", series)
