"""This module exports the metrics of models, their compiled programs, and dense kernels."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotrows_server._metrics.histograms import DurationHistogram, histogram_family
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._store import Store


class ModelCollector(Collector):
    """A `ModelCollector` reports each model's size and run times, and the cache of programs."""

    def __init__(self, store: Store) -> None:
        self._catalog, self._runner = store.catalog, store.runner
        self._histograms: dict[
            str, DurationHistogram
        ] = {}  # This dict is replaced rather than changed, because a scrape may be reading it.

    def observe(self, name: str, seconds: float) -> None:
        if name not in self._histograms:
            live = self._catalog.models
            self._histograms = {k: each for k, each in self._histograms.items() if k in live} | {
                name: DurationHistogram()
            }
        self._histograms[name].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        models, histograms, runner = self._catalog.models, self._histograms, self._runner
        yield histogram_family(
            "hotrows_model_seconds",
            "Time that a model ran, with its reads and its copies to and from the device.",
            "model",
            {name: histograms.get(name, DurationHistogram()).counts() for name in models},
        )
        sizes = GaugeMetricFamily("hotrows_model_bytes", "A model's weights.", labels=["model"])
        for name, model in models.items():
            sizes.add_metric([name], model.nbytes)
        runs = CounterMetricFamily("hotrows_model_runs", "Runs of models.", labels=["how"])
        for how, count in runner.runs.items():
            runs.add_metric([how], count)
        yield from (sizes, runs)
        yield GaugeMetricFamily(
            "hotrows_model_cache_shapes", "Sets of shapes that are compiled.", runner.programs
        )
        yield GaugeMetricFamily(
            "hotrows_model_cache_bytes", "The device's memory that they hold.", runner.nbytes
        )


class DenseCollector(Collector):
    """A `DenseCollector` reports how many of a GPU's dense ops each kind of kernel has run."""

    def __init__(self, computer: ComputeRunner) -> None:
        self._kernels = computer.backend.kernels

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "hotrows_gpu_dense_calls", "Products, convolutions and the like.", labels=["kernel"]
        )
        for kernel, count in self._kernels.calls().items():
            calls.add_metric([kernel], count)
        yield calls
