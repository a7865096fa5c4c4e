"""This module exports the metrics of models, their compiled programs, and dense kernels."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotrows_server._metrics.families import DurationHistogram, counter_family, histogram_family
from hotrows_server._store import Store


class ModelCollector(Collector):
    """A `ModelCollector` reports the metrics of models, their programs, and dense ops."""

    def __init__(self, store: Store) -> None:
        self._catalog, self._runner = store.catalog, store.runner
        self._kernels = store.compute_runner.backend.kernels if store.engine.device_uuid else None
        # These dicts are replaced rather than changed, because a scrape may be reading them.
        self._models: dict[str, DurationHistogram] = {}
        self._ops: dict[str, DurationHistogram] = {}

    def observe_op(self, name: str, seconds: float) -> None:
        """Record a dense op's duration. Only supported ops run, so there are few series."""
        if name not in self._ops:
            self._ops = self._ops | {name: DurationHistogram()}
        self._ops[name].observe(seconds)

    def observe_model(self, name: str, seconds: float) -> None:
        if name not in self._models:
            live = {key: each for key, each in self._models.items() if key in self._catalog.models}
            self._models = live | {name: DurationHistogram()}
        self._models[name].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        models, histograms, runner = self._catalog.models, self._models, self._runner
        yield histogram_family(
            "hotrows_model_seconds",
            "Time that a model ran, with its reads and its copies to and from the device.",
            "model",
            {name: histograms.get(name, DurationHistogram()).counts() for name in models},
        )
        sizes = GaugeMetricFamily(
            "hotrows_model_bytes", "Size of a model's weights.", labels=["model"]
        )
        for name, model in models.items():
            sizes.add_metric([name], model.nbytes)
        yield sizes
        yield counter_family("hotrows_model_runs", "Runs of models.", "how", runner.runs)
        yield GaugeMetricFamily(
            "hotrows_model_cache_shapes",
            "Sets of input shapes in the model cache.",
            runner.programs,
        )
        yield GaugeMetricFamily(
            "hotrows_model_cache_bytes", "Device memory that the model cache holds.", runner.nbytes
        )
        yield histogram_family(
            "hotrows_compute_seconds",
            "Time that a dense op ran, with its reads and its copies to and from the device.",
            "op",
            {name: each.counts() for name, each in self._ops.items()},
        )
        if self._kernels is not None:
            help = "Calls of the GPU's matmul and convolution kernels."
            yield counter_family("hotrows_gpu_dense_calls", help, "kernel", self._kernels.calls())
