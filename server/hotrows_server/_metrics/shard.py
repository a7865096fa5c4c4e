"""Of a server that is one of several shards. They are read when scraped."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from hotrows_server._store import Store


class ShardCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        store, manifest = self._store, self._store.catalog.manifest
        if (identity := manifest.shard) is None:
            return
        about = {
            "cluster": identity.cluster,
            "shard": str(identity.index),
            "shards": str(identity.count),
        }
        yield InfoMetricFamily("hotrows_shard", "Its place in its cluster.", about)
        yield GaugeMetricFamily(
            "hotrows_staged_switches", "Waiting to be finished or dropped.", len(manifest.staged)
        )
        switches = CounterMetricFamily(
            "hotrows_switches", "Loads, releases and rollbacks across shards.", labels=["outcome"]
        )
        for outcome, count in store.switches.outcomes.items():
            switches.add_metric([outcome], count)
        yield switches
        yield CounterMetricFamily(
            "hotrows_misrouted_requests", "Refused for another shard's key.", store.engine.misrouted
        )
