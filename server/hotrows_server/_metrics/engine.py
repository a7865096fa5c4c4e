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
    """An `EngineCollector` reports the metrics of the Executor, the queue, memory and tables."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        yield from self._executor()
        yield from self._tables()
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

    def _tables(self) -> Iterator[Metric]:
        moved = CounterMetricFamily("hotrows_rows", "Ids read or written.", labels=["table", "op"])
        size = GaugeMetricFamily("hotrows_table_rows", "Rows in a table.", labels=["table"])
        memory = GaugeMetricFamily(
            "hotrows_table_memory_bytes",
            "Memory that a table holds.",
            labels=["table", "part", "placement"],
        )
        absent = CounterMetricFamily(
            "hotrows_absent_keys", "Ids read that the table lacked.", labels=["table"]
        )
        saturated = CounterMetricFamily(
            "hotrows_saturated_steps",
            "Optimizer steps in which a number overflowed, and was held at the largest finite one.",
            labels=["table"],
        )
        cached = CounterMetricFamily(
            "hotrows_cache_reads", "Rows read from a host table.", labels=["table", "result"]
        )
        for name, settings, table in self._store.entries():
            counts = table.counts()
            for op, rows in table.rows_by_op().items():
                moved.add_metric([name, op], rows)
            size.add_metric([name], counts["size"])
            absent.add_metric([name], counts["absent"])
            saturated.add_metric([name], counts["saturated_steps"])
            memory.add_metric([name, "rows", settings.placement], counts["row_bytes"])
            memory.add_metric([name, "optimizer", settings.placement], counts["state_bytes"])
            if settings.num_rows is None:
                memory.add_metric([name, "index", "device"], counts["index_bytes"])
            if settings.key_type == "string":
                memory.add_metric([name, "strings", "host"], counts["text_bytes"])
            if settings.placement == "host":
                memory.add_metric([name, "cache", "device"], counts["cache_bytes"])
                cached.add_metric([name, "hit"], counts["cache_hits"])
                cached.add_metric([name, "miss"], counts["cache_misses"])
        yield from (moved, size, memory, absent, saturated, cached)
