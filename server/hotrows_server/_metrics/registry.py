"""This module gathers all of a server's metrics in one registry."""

from collections.abc import Callable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from hotrows_server._metrics.counters import RequestCounters
from hotrows_server._metrics.engine import EngineCollector
from hotrows_server._metrics.gpu import GpuCollector
from hotrows_server._metrics.models import ModelCollector
from hotrows_server._metrics.requests import RequestCollector
from hotrows_server._metrics.storage import StorageCollector
from hotrows_server._metrics.tables import table_metrics
from hotrows_server._store import Store


class Metrics(RequestCounters):
    """A `Metrics` holds the server's registry, and is also the owner's own `RequestCounters`."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(EngineCollector(store))
        registry.register(StorageCollector(store))
        if uuid := store.engine.device_uuid:
            registry.register(GpuCollector(uuid))
        self.requests = RequestCollector(self)
        self.models = ModelCollector(store)
        registry.register(self.requests)
        registry.register(self.models)
        self.count_worker_death = Counter(
            "hotrows_worker_deaths", "Workers that exited unexpectedly.", registry=registry
        ).inc

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(name, help, registry=self.registry).set_function(read)

    def text(self) -> str:
        others = prometheus_client.generate_latest(self.registry).decode()
        return others + table_metrics(self._store)
