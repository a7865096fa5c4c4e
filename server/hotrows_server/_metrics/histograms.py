"""Histograms that are cheap to fill."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Mapping, MutableSequence, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hotrows_server._native import SECONDS_BOUNDS

# The upper bounds, a count for each and for what is past them, and the sum.
Counts = tuple[Sequence[float], Sequence[float], float]
TIMES_CELLS = len(SECONDS_BOUNDS) + 2


def histogram_family(name: str, help: str, label: str, series: Mapping[str, Counts]) -> Metric:
    family = HistogramMetricFamily(name, help, labels=[label])
    for value, (bounds, counts, total) in series.items():
        edges = [*map(floatToGoString, bounds), "+Inf"]
        family.add_metric(
            [value], list(zip(edges, itertools.accumulate(counts), strict=True)), total
        )
    return family


def summed(parts: Sequence[Counts]) -> Counts:
    bounds, counts, totals = zip(*parts, strict=True)
    return bounds[0], list(map(sum, zip(*counts, strict=True))), sum(totals)


class Times:
    """For one thread to fill. prometheus_client's own takes locks, and ten times as long."""

    __slots__ = ("_cells",)

    def __init__(self, cells: MutableSequence[float] | None = None) -> None:
        self._cells = [0.0] * TIMES_CELLS if cells is None else cells  # The last is the sum.

    def observe(self, seconds: float) -> None:
        cells = self._cells
        cells[bisect_left(SECONDS_BOUNDS, seconds)] += 1
        cells[-1] += seconds

    def counts(self) -> Counts:
        *counts, total = self._cells
        return SECONDS_BOUNDS, counts, total


class TimesByLabel(Collector):
    def __init__(self, name: str, help: str, label: str) -> None:
        self._about = name, help, label
        self.times: dict[str, Times] = {}

    def collect(self) -> Iterator[Metric]:
        series = {value: times.counts() for value, times in self.times.items()}
        yield histogram_family(*self._about, series)
