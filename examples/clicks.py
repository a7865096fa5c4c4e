"""This module generates synthetic click data for the DLRM examples.

Each impression has a few numeric features, a few bags of ids, and a label.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

NUMBERS = 13
TABLE_ROWS = {"users": 2000, "items": 1000, "categories": 30}
# For each feature: its table, and the minimum and maximum number of ids in a bag.
FEATURES = {
    "user": ("users", 1, 1),
    "item": ("items", 1, 1),
    "history": ("items", 0, 8),
    "categories": ("categories", 1, 3),
}


class Batch(NamedTuple):
    """A `Batch` holds the features and labels of several impressions."""

    numbers: torch.Tensor
    # Each feature's ids and offsets, in the form that nn.EmbeddingBag takes.
    bags: dict[str, tuple[torch.Tensor, torch.Tensor]]
    clicked: torch.Tensor


def batches(size: int, *, seed: int = 0, device: str = "cpu") -> Iterator[Batch]:
    """Yield batches forever.

    Every seed samples from the same distribution, in which low ids are the most frequent.
    """
    world, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    slopes = world.normal(0, 0.2, NUMBERS)
    appeal = {table: world.normal(0, 1, rows) for table, rows in TABLE_ROWS.items()}
    while True:
        numbers = rng.normal(0, 1, (size, NUMBERS))
        logits, bags = numbers @ slopes, {}
        for feature, (table, fewest, most) in FEATURES.items():
            lengths = rng.integers(fewest, most + 1, size)
            ids = (TABLE_ROWS[table] ** rng.random(lengths.sum())).astype(np.int64) - 1
            sums = np.bincount(np.repeat(np.arange(size), lengths), appeal[table][ids], size)
            logits += sums / lengths.clip(1)
            offsets = lengths.cumsum() - lengths
            bags[feature] = torch.tensor(ids, device=device), torch.tensor(offsets, device=device)
        clicked = rng.random(size) < 1 / (1 + np.exp(-logits))
        yield Batch(
            torch.tensor(numbers, dtype=torch.float32, device=device),
            bags,
            torch.tensor(clicked, dtype=torch.float32, device=device),
        )
