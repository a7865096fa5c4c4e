"""Prometheus metrics. Labels come from fixed lists, or are the names of tables that exist."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

import hotrows
from hotrows._errors import ERRORS
from hotrows_server import _native
from hotrows_server._store import METHODS, Store

# "read" and "write" are requests with ops of several kinds, or refused before their kind was known.
_OPS = (
    "lookup",
    "pool",
    "put",
    "update",
    "delete",
    "read",
    "write",
    "scan",
    *(m.op for m in METHODS.values()),
)

_EXECUTOR_HISTOGRAMS = {
    "queue_seconds": (
        "hotrows_queue_wait_seconds",
        "Time from a request's submission to its batch.",
    ),
    "batch_requests": ("hotrows_batch_requests", "Requests that ran together."),
    "device_seconds": ("hotrows_gpu_seconds", "Time from a batch's launch to its end."),
}


class _EngineCollector(Collector):
    """Reads the engine's own counters when scraped, so that they cost requests nothing."""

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
        yield InfoMetricFamily("hotrows", "The release and the device in use.", about)
        yield GaugeMetricFamily(
            "hotrows_queue_requests", "Requests queued or running.", engine.queued
        )
        yield CounterMetricFamily(
            "hotrows_repeated_writes", "Writes that had already applied.", engine.repeated_writes
        )
        try:
            free, total = engine.memory()
        except RuntimeError:  # With a failed GPU, the other metrics matter all the more.
            return
        yield GaugeMetricFamily("hotrows_device_memory_free_bytes", "Free on the device.", free)
        yield GaugeMetricFamily("hotrows_device_memory_total_bytes", "All on the device.", total)

    def _executor(self) -> Iterator[Metric]:
        stats = {"read": self._store.engine.stats(False), "write": self._store.engine.stats(True)}
        for key, (name, description) in _EXECUTOR_HISTOGRAMS.items():
            family = HistogramMetricFamily(name, description, labels=["kind"])
            for kind, histograms in stats.items():
                bounds, counts, total = histograms[key]
                labels = [*map(floatToGoString, bounds), "+Inf"]
                buckets = list(zip(labels, itertools.accumulate(counts), strict=True))
                family.add_metric([kind], buckets, total)
            yield family

    def _tables(self) -> Iterator[Metric]:
        moved = CounterMetricFamily("hotrows_rows", "Ids read or written.", labels=["table", "op"])
        size = GaugeMetricFamily("hotrows_table_rows", "Rows held.", labels=["table"])
        memory = GaugeMetricFamily(
            "hotrows_table_memory_bytes", "Memory held.", labels=["table", "part", "placement"]
        )
        absent = CounterMetricFamily(
            "hotrows_absent_keys", "Ids read that the table lacked.", labels=["table"]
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
        yield from (moved, size, memory, absent, cached)


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_EngineCollector(store))
        durations = Histogram(
            "hotrows_request_duration_seconds",
            "Time from a request's arrival until its reply is handed to gRPC.",
            ["op"],
            buckets=_native.SECONDS_BOUNDS,
            registry=self.registry,
        )
        errors = Counter(
            "hotrows_errors", "Requests that failed.", ["status", "error"], registry=self.registry
        )
        # Made now, so that each series starts at 0 and a request does not search for its own.
        self.observe = {op: durations.labels(op).observe for op in _OPS}
        self._errors = {name: errors.labels(cls._status, name) for name, cls in ERRORS.items()}
        self.count_cancelled = errors.labels("CANCELLED", "Cancelled").inc

    def count_error(self, error: hotrows.Error) -> None:
        self._errors[type(error).__name__].inc()
