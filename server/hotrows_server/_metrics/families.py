"""This module builds labelled metric families, and has a histogram that is cheap to update."""

import itertools
from bisect import bisect_left
from collections.abc import Mapping, MutableSequence, Sequence

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from hotrows_server._native import SECONDS_BOUNDS

# These are the buckets' upper bounds, a count for each bucket and for the overflow, and the sum.
HistogramData = tuple[Sequence[float], Sequence[float], float]
HISTOGRAM_CELLS = len(SECONDS_BOUNDS) + 2


def counter_family(name: str, help: str, label: str, series: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(name, help, labels=[label])
    for value, count in series.items():
        family.add_metric([value], count)
    return family


def histogram_family(
    name: str, help: str, label: str, series: Mapping[str, HistogramData]
) -> Metric:
    family = HistogramMetricFamily(name, help, labels=[label])
    for value, (bounds, counts, total) in series.items():
        edges = [*map(floatToGoString, bounds), "+Inf"]
        family.add_metric(
            [value], list(zip(edges, itertools.accumulate(counts), strict=True)), total
        )
    return family


def summed(parts: Sequence[HistogramData]) -> HistogramData:
    bounds, counts, totals = zip(*parts, strict=True)
    return bounds[0], list(map(sum, zip(*counts, strict=True))), sum(totals)


class DurationHistogram:
    """A `DurationHistogram` counts durations in buckets. Only one thread may update it.

    The histogram of prometheus_client takes locks, and is ten times slower.
    """

    __slots__ = ("_cells",)

    def __init__(self, cells: MutableSequence[float] | None = None) -> None:
        # The last cell is the sum.
        self._cells = [0.0] * HISTOGRAM_CELLS if cells is None else cells

    def observe(self, seconds: float) -> None:
        cells = self._cells
        cells[bisect_left(SECONDS_BOUNDS, seconds)] += 1
        cells[-1] += seconds

    def counts(self) -> HistogramData:
        *counts, total = self._cells
        return SECONDS_BOUNDS, counts, total
