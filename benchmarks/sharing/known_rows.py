"""This module makes tables whose rows are known, so that even huge results are cheap to check."""

import functools
from typing import Any

import numpy as np

import hotrows

PERIOD = 251  # Row `i` of a table is row `i % PERIOD` of the pattern.


@functools.cache
def pattern(dim: int) -> np.ndarray:
    """Return rows of -1, 0 and 1, whose sums in float32 are exact in any order."""
    return np.random.default_rng(dim).integers(-1, 2, (PERIOD, dim)).astype(np.float32)


def rows_of(ids: np.ndarray, dim: int) -> np.ndarray:
    return np.asarray(pattern(dim)[ids % PERIOD])


def sums_of(bags: np.ndarray, dim: int) -> np.ndarray:
    cells = bags % PERIOD
    cells += PERIOD * np.arange(len(bags))[:, None]
    counts = np.bincount(cells.ravel(), minlength=PERIOD * len(bags))
    return np.asarray(counts.reshape(-1, PERIOD).astype(np.float32) @ pattern(dim))


def create(db: hotrows.Client, name: str, rows: int, dim: int, **settings: Any) -> hotrows.Table:
    table = db.create_table(name, dim=dim, num_rows=rows, **settings)
    step = PERIOD * max(1, (8 << 20) // (PERIOD * dim))
    block = rows_of(np.arange(min(step, rows)), dim)
    for first in range(0, rows, step):
        ids = np.arange(first, min(first + step, rows))
        table.put(ids, block[: len(ids)])
    return table


def random_bags(rows: int, bags: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(rows, size=(bags, length))
