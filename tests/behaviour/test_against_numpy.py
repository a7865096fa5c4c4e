"""These tests compare each optimizer with its formula, written in NumPy.

torch cannot be the reference here, because it has no sparse step with weight decay.
"""

import numpy as np
import pytest

from hotrows import SGD, Adagrad, Adam, RowwiseAdagrad
from support import make


def step(optimizer, number, lr, rows, first, second, grads):
    """Return the given rows and their optimizer state after one step."""
    grads = grads + optimizer.weight_decay * rows
    if isinstance(optimizer, SGD):
        return rows - lr * grads, first, second
    if isinstance(optimizer, Adam):
        b1, b2 = optimizer.betas
        first, second = b1 * first + (1 - b1) * grads, b2 * second + (1 - b2) * grads**2
        lr *= np.sqrt(1 - b2**number) / (1 - b1**number)
        return rows - lr * first / (np.sqrt(second) + optimizer.eps), first, second
    rowwise = isinstance(optimizer, RowwiseAdagrad)
    second = second + ((grads**2).mean(1, keepdims=True) if rowwise else grads**2)
    lr /= 1 + (number - 1) * optimizer.lr_decay
    return rows - lr * grads / (np.sqrt(second) + optimizer.eps), first, second


@pytest.mark.parametrize("dim", [1, 6, 24, 128, 131, 300])
@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.01, weight_decay=0.3),
        Adagrad(0.1, weight_decay=0.3, eps=1e-2),
        RowwiseAdagrad(0.1, eps=1e-2),
        RowwiseAdagrad(0.1, weight_decay=0.3, lr_decay=0.5, initial_accumulator_value=2),
        Adam(0.1, eps=1e-2),
        Adam(0.1, weight_decay=0.3, betas=(0.5, 0.8), eps=1e-2),
    ],
    ids=lambda optimizer: f"{type(optimizer).__name__}-{optimizer.weight_decay}",
)
@pytest.mark.floats
def test_optimizer_steps_match_their_formulas(db, optimizer, dim):
    rng = np.random.default_rng(dim)
    rows = rng.normal(size=(200, dim)).astype("f4").astype("f8")
    table = make(db, rows, optimizer=optimizer)
    first = np.zeros_like(rows)
    second = np.full_like(rows, getattr(optimizer, "initial_accumulator_value", 0))
    for number, lr in enumerate([None, 0.02, None, None], 1):
        ids = rng.zipf(1.3, 400) % 200
        grads = rng.normal(size=(400, dim)).astype("f4")
        table.update(ids, grads, lr=lr)
        sums, named = np.zeros_like(rows), np.unique(ids)
        np.add.at(sums, ids, grads)
        rows[named], first[named], second[named] = step(
            optimizer, number, lr or optimizer.lr, *(a[named] for a in (rows, first, second, sums))
        )
        np.testing.assert_allclose(table[range(200)], rows, atol=5e-5)
