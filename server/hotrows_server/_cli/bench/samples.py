"""This module draws the ids to request, and computes their expected values before timing starts."""

import itertools
import math
import random

import numpy as np
from numpy.typing import NDArray

import hotrows
from hotrows_server._cli.bench.workload import Workload

_SEED = 1
_GOLDEN = 0x9E3779B97F4A7C15
# Even at one cache line a row, this many uniform ids reach 128 MiB: more than a GPU's cache.
_MAX_IDS = 1 << 21

INIT = hotrows.Uniform(0, 1, seed=_SEED)
"""The table's rows are a known function of id and column, so they need no loading."""


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _initial_values(ids: NDArray[np.int64], columns: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Compute initial values by docs/numerics.md, independently of the server under test."""
    golden = np.uint64(_GOLDEN)
    rows = _mix(_mix(np.array([_SEED + _GOLDEN], np.uint64)) + ids.view(np.uint64) * golden)
    bits = _mix(rows + (columns.astype(np.uint64) + np.uint64(1)) * golden)
    return (bits >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _zipf(rng: np.random.Generator, rows: int, exponent: float, count: int) -> NDArray[np.int64]:
    # NumPy's Zipf has no upper bound and needs an exponent above 1, and a weight for every row
    # would take gigabytes. So ranks are grouped in narrow bands, and each of the hottest ranks has
    # a band of its own.
    edges = np.unique(np.geomspace(1, rows + 1, 1 << 15).round().astype(np.int64))
    first, widths = edges[:-1], np.diff(edges)
    weights = widths * (first + (widths - 1) / 2) ** -exponent
    bands = np.repeat(np.arange(len(first)), rng.multinomial(count, weights / weights.sum()))
    ranks = rng.permutation(first[bands] + rng.integers(widths[bands]))
    # Hot rows are scattered, as in a real table. Adjacent rows would share memory pages.
    stride = next(n for n in itertools.count(2_654_435_761) if math.gcd(n, rows) == 1)
    return (ranks.view(np.uint64) * np.uint64(stride) % np.uint64(rows)).view(np.int64)


class Samples:
    """A `Samples` is a long array of ids, from which each request takes a random window."""

    def __init__(self, workload: Workload, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._windows = min(_MAX_IDS, max(1 << 16, 64 * workload.rows))
        count = self._windows + workload.ids
        if workload.zipf_exponent is None:
            self.ids = rng.integers(workload.rows, size=count)
        else:
            self.ids = _zipf(rng, workload.rows, workload.zipf_exponent, count)
        # One value is enough to tell a row from any other. Computing all the values would take
        # longer than the server takes to send them.
        self._columns = rng.integers(workload.dim, size=count, dtype=np.uint16)
        self._expected = _initial_values(self.ids, self._columns)
        self._positions = np.arange(workload.ids)
        self._shape = (workload.ids, workload.dim)
        self._random = random.Random(seed)

    def window(self) -> slice:
        start = self._random.randrange(self._windows)
        return slice(start, start + self._shape[0])

    def check(self, window: slice, rows: NDArray[np.float32]) -> None:
        if rows.shape != self._shape:
            raise hotrows.Error(f"a lookup gave rows of shape {rows.shape}, not {self._shape}")
        columns, expected = self._columns[window], self._expected[window]
        got = rows[self._positions, columns]
        if (wrong := got != expected).any():
            at = wrong.argmax()
            raise hotrows.Error(
                f"a lookup gave a wrong row: id {self.ids[window][at]} has {got[at]} in column "
                f"{columns[at]}, not {expected[at]}; unless something else wrote to the bench's "
                "table, the server or its device is at fault"
            )
