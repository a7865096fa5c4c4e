"""This module defines the rows that every contender holds, and the ids that clients read."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hotrows

DIM = 64
ROW_BYTES = 4 * DIM
Ids = NDArray[np.int64]
Rows = NDArray[np.float32]


def values_of(keys: Any, columns: Any) -> Any:
    """Return the keys' values, in NumPy or torch. They are small integers, so sums are exact."""
    return (keys[..., None] * 7919 + columns * 104_729) % 65_521 - 32_760


def truth(keys: Ids) -> Rows:
    """Return the rows that every contender must hold for these keys."""
    rows: Rows = values_of(keys, np.arange(DIM)).astype(np.float32)
    return rows


@functools.cache
def id_sets(rows: int, count: int) -> list[Ids]:
    """Return the same sets of ids in every process. Their rows together exceed a GPU's cache."""
    sets = max(4, min(rows // 32, 1 << 18) // count)
    return list(np.random.default_rng(count).integers(rows, size=(sets, count)))


def fill(table: hotrows.Table, ids: Ids, first_key: int = 0) -> None:
    for part in np.array_split(ids, len(ids) // 100_000 + 1):
        table.put(part, truth(part + first_key))
