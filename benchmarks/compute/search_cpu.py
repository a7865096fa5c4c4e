"""This benchmark times the CPU backend's search against NumPy's matmul and `argpartition`.

hotrows uses half of the cores. NumPy uses as many as its BLAS is allowed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hotrows
import hotrows_server
from benchmarks.measure import Figure, call_times, micros
from hotrows._common.planning.search import Metric

ROWS, STRING_ROWS, DIM, K = 1_000_000, 300_000, 64, 100
Floats = NDArray[np.float32]


def best_scores(rows: Floats, queries: Floats, metric: Metric, squares: Floats) -> Any:
    """Return the top K scores by NumPy. `squares` are the rows' precomputed squared lengths."""
    similarities = queries @ rows.T
    if metric == "cosine":
        similarities /= np.sqrt(squares)
    elif metric == "l2":
        similarities -= squares / 2
    positions = np.argpartition(similarities, -K, axis=1)[:, -K:]
    best = -np.sort(-np.take_along_axis(similarities, positions, axis=1), axis=1)
    own = (queries**2).sum(axis=1, keepdims=True)
    return {"dot": best, "cosine": best / np.sqrt(own), "l2": own - 2 * best}[metric]


def against_numpy(table: hotrows.Table, rows: Floats, count: int, metric: Metric) -> Figure:
    queries = np.random.default_rng(1).standard_normal((count, DIM), np.float32)
    squares = np.einsum("ij,ij->i", rows, rows)
    np.testing.assert_allclose(
        table.search(queries, k=K, metric=metric).scores,
        best_scores(rows, queries, metric, squares),
        rtol=1e-4,
    )
    ours, theirs = call_times(
        lambda _: table.search(queries, k=K, metric=metric),
        lambda _: best_scores(rows, queries, metric, squares),
        repeats=4 if count == 1 else 1,
    )
    return Figure(
        f"CPU: top {K} of 1M float32 rows by {metric}, dim {DIM}, "
        f"{count} {'query' if count == 1 else 'queries'}",
        micros(ours),
        f"NumPy {micros(theirs)}",
        f"{theirs / ours:.2f}x as fast",
        "",
        True,
    )


def ties(table: hotrows.Table) -> Iterator[Figure]:
    """Time searches with ties. Every row is stored twice, so only an odd k splits a tied pair."""
    queries = np.random.default_rng(2).standard_normal((64, DIM), np.float32)
    untied, *tied = call_times(
        lambda _: table.search(queries, k=10),
        lambda _: table.search(queries, k=9),
        lambda _: table.search(np.zeros_like(queries), k=10),
        repeats=1,
    )
    for what, taken in zip(("two rows tie", "all rows tie"), tied, strict=True):
        yield Figure(
            f"CPU: 64 queries of 300,000 string keys, where {what} for the last place",
            micros(taken),
            f"no tie {micros(untied)}",
            f"{taken / untied:.2f}x as long",
            "",
            True,
        )


def run(device: str) -> Iterator[Figure]:
    rows = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    metrics: tuple[Metric, ...] = ("dot", "cosine", "l2")
    with hotrows_server.open(device="cpu") as db:
        table = db.load("rows", rows)
        for metric in metrics:
            for count in (1, 64):
                yield against_numpy(table, rows, count, metric)
        words = db.create_table("words", dim=DIM, key_type="string")
        words.put([f"key {n}" for n in range(STRING_ROWS)], rows[np.arange(STRING_ROWS) // 2])
        yield from ties(words)
