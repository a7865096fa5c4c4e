"""What runs a GPU's dense ops."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from hotrows_server._models.compute import ComputeRunner


class DenseCollector(Collector):
    def __init__(self, computer: ComputeRunner) -> None:
        self._kernels = computer.backend.kernels

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "hotrows_gpu_dense_calls", "Products, convolutions and the like.", labels=["kernel"]
        )
        for kernel, count in self._kernels.calls().items():
            calls.add_metric([kernel], count)
        yield calls
