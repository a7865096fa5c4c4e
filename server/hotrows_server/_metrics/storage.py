"""This module exports the metrics of the Store. They are read at each scrape."""

import contextlib
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from hotrows_server._metrics.families import counter_family, histogram_family
from hotrows_server._store import Store
from hotrows_server._store.maintenance import StorageMaintenance
from hotrows_server._store.pacing import paced

_Gauge = tuple[str, str, float]


class StorageCollector(Collector):
    """A `StorageCollector` reports the metrics of the log, snapshots, releases and shards."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._started = time.time()

    def collect(self) -> Iterator[Metric]:
        store, maintenance = self._store, self._store.maintenance
        about = {"durability": maintenance.storage.durability if maintenance else "none"}
        yield InfoMetricFamily("hotrows_storage", "The server's durability mode.", about)
        releases = {"publish": store.releases.published, "rollback": store.releases.rolled_back}
        yield counter_family("hotrows_releases", "Releases and rollbacks.", "action", releases)
        drafted = store.switches.nbytes() + sum(draft.nbytes() for draft in store.drafts())
        gauges: list[_Gauge] = [
            ("draft_bytes", "Memory that loads and drafts hold.", drafted),
            # These two gauges distinguish a slow start or stop from a failed device.
            ("recovering", "1 while the server recovers its tables.", not store.ready),
            ("stopping", "1 while the server shuts down.", store.catalog.stopping.is_set()),
        ]
        if maintenance is not None:
            yield from self._counts(maintenance)
            # If the disk has failed, the scrape must still return the other metrics.
            with contextlib.suppress(OSError):
                free, total = maintenance.storage.directory.space()
                gauges.append(("disk_free_bytes", "Free space on the data disk.", free))
                gauges.append(("disk_total_bytes", "Total space on the data disk.", total))
            if store.ready:  # Until then the tables and the log are only partly known.
                gauges += self._backlog(maintenance)
        for name, description, value in gauges:
            yield GaugeMetricFamily(f"hotrows_{name}", description, value)
        yield from self._shard()

    def _counts(self, maintenance: StorageMaintenance) -> Iterator[Metric]:
        flushes, size, writes, log_errors = self._store.engine.log_stats()
        yield histogram_family(
            "hotrows_log_flush_seconds",
            "Time to sync the log.",
            "durability",
            {maintenance.storage.durability: flushes},
        )
        yield CounterMetricFamily("hotrows_logged_bytes", "Bytes appended to the log.", size)
        yield CounterMetricFamily("hotrows_logged_writes", "Writes appended to the log.", writes)
        yield CounterMetricFamily(
            "hotrows_snapshots", "Snapshots taken.", maintenance.snapshots.count
        )
        errors = {"log": log_errors, "files": maintenance.storage.directory.errors}
        yield counter_family(
            "hotrows_disk_errors", "Failures of the log or of other files.", "part", errors
        )

    def _backlog(self, maintenance: StorageMaintenance) -> list[_Gauge]:
        catalog, snapshots = self._store.catalog, maintenance.snapshots
        unsaved = [entry.nbytes() for entry in paced(catalog.unsaved())]
        limit = maintenance.log_limit()
        age = max(0.0, time.time() - (catalog.manifest.snapshot_time or self._started))
        return [
            ("log_size_bytes", "Size of the log that a restart would replay.", catalog.log_bytes()),
            ("log_limit_bytes", "Log size that triggers a snapshot.", limit),
            ("snapshot_age_seconds", "Time since the last snapshot, or else since startup.", age),
            ("snapshot_duration_seconds", "Time that the last snapshot took.", snapshots.seconds),
            (
                "snapshot_pause_seconds",
                "Time that the last snapshot blocked writes.",
                snapshots.pause_seconds,
            ),
            ("unsaved_tables", "Tables written to since they were saved.", len(unsaved)),
            ("unsaved_bytes", "Memory of the tables that have unsaved writes.", sum(unsaved)),
            ("recovery_seconds", "Time that recovery took.", maintenance.recovery_seconds),
        ]

    def _shard(self) -> Iterator[Metric]:
        store, manifest = self._store, self._store.catalog.manifest
        if (shard := manifest.shard) is None:
            return
        about = {"cluster": shard.cluster, "shard": str(shard.index), "shards": str(shard.count)}
        yield InfoMetricFamily("hotrows_shard", "This shard's place in its cluster.", about)
        yield GaugeMetricFamily(
            "hotrows_staged_switches",
            "Switches that wait to be completed or dropped.",
            len(manifest.staged),
        )
        help = "Loads, releases and rollbacks across shards."
        yield counter_family("hotrows_switches", help, "outcome", store.switches.outcomes)
        yield CounterMetricFamily(
            "hotrows_misrouted_requests",
            "Requests that were rejected because they had another shard's key.",
            store.engine.misrouted,
        )
