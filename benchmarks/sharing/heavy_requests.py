"""This module defines the heavy requests: their tables, how to send them and how to check them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hotrows
from benchmarks.sharing import known_rows
from benchmarks.sharing.cases import scaled, timeout_on
from hotrows._common.settings import Placement

TABLE = "heavy"
TABLE_VALUES = 64_000_000  # A pooled table has 256 MB, which is more than any processor's cache.


class HeavyRequest(NamedTuple):
    """A `HeavyRequest` can be sent again and again. Each function below creates its table."""

    work: str
    send: Callable[[hotrows.Client], Any]
    check: Callable[[Any], bool]
    reset: Callable[[], object] = lambda: None  # This runs before each request, and is not timed.


def pool(
    db: hotrows.Client, *, bags: int, length: int, dim: int, placement: Placement = "device"
) -> HeavyRequest:
    rows = scaled(TABLE_VALUES // dim)
    known_rows.create(db, TABLE, rows, dim, placement=placement)
    ids = known_rows.random_bags(rows, bags, scaled(length))
    return HeavyRequest(
        f"pool {bags:,} x {ids.shape[1]:,} ids, dim {dim:,}, on the {placement}",
        lambda client: client.read([hotrows.Pool(TABLE, ids)])[0].rows,
        lambda sums: np.array_equal(sums, known_rows.sums_of(ids, dim)),
    )


def pool_of_absent_keys(db: hotrows.Client) -> HeavyRequest:
    table = db.create_table(TABLE, dim=128, init=hotrows.Normal(1))
    keys = known_rows.random_bags(1 << 62, scaled(2000), 1000)

    def check(result: hotrows.ReadResult) -> bool:
        sums = table.lookup(keys[::100]).rows.sum(axis=1)
        return not result.found.any() and np.allclose(result.rows[::100], sums, atol=1e-2)

    return HeavyRequest(
        f"pool {len(keys):,} x 1,000 absent keys, dim 128",
        lambda client: client.read([hotrows.Pool(TABLE, keys)])[0],
        check,
    )


def random_queries(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, 64), np.float32)


def search(db: hotrows.Client, device: str, count: int) -> HeavyRequest:
    rows = scaled(200_000 if device == "cpu" else 10_000_000)
    table = db.create_table(TABLE, dim=64, num_rows=rows, init=hotrows.Normal(1))
    queries = random_queries(count)

    def check(hits: hotrows.SearchResult) -> bool:
        """Check the scores of some queries, and that a sample of the table has no better row."""
        some, keys, scores = queries[::100], hits.keys[::100], hits.scores[::100]
        sample = np.arange(0, rows, max(1, rows // 50_000))
        better = some @ table[sample].T > scores[:, -1:] + 1e-3
        return np.allclose(np.einsum("qd,qkd->qk", some, table[keys]), scores, atol=1e-3) and all(
            np.isin(sample[mask], found).all() for mask, found in zip(better, keys, strict=True)
        )

    return HeavyRequest(
        f"search {rows:,} rows for {count:,} queries, dim 64",
        lambda client: client.table(TABLE).search(queries),
        check,
    )


def dense_op(db: hotrows.Client, device: str) -> HeavyRequest:
    rows, dim = scaled(2048 if device == "cpu" else 4096), 16_384
    known_rows.create(db, TABLE, rows, dim)
    matrix = hotrows.Lookup(TABLE, np.arange(rows))
    pattern, at = known_rows.pattern(dim), np.arange(rows) % known_rows.PERIOD
    return HeavyRequest(
        f"multiply {rows:,} looked-up rows by their transpose, dim {dim:,}",
        lambda client: client.compute("Gemm", matrix, matrix, transB=1),
        lambda product: np.array_equal(product, (pattern @ pattern.T)[at][:, at]),
    )


def _megabytes(rows: int) -> str:
    return f"{rows * 64 * 4 / 1e6:,.0f} MB"


def export(db: hotrows.Client, device: str, folder: Path) -> HeavyRequest:
    rows, path = scaled(2_000_000), folder / "export.npy"
    known_rows.create(db, TABLE, rows, 64)
    sample = np.arange(0, rows, 997)
    return HeavyRequest(
        f"export {_megabytes(rows)}",
        lambda client: client.table(TABLE).export(path, timeout=timeout_on(device)),
        lambda _: np.array_equal(np.load(path, "r")[sample], known_rows.rows_of(sample, 64)),
        lambda: path.unlink(missing_ok=True),
    )


def snapshot(db: hotrows.Client, device: str, data: Path) -> HeavyRequest:
    rows = scaled(4_000_000)
    table = db.create_table(TABLE, dim=64, num_rows=rows, init=hotrows.Normal(1))
    return HeavyRequest(
        f"snapshot {_megabytes(rows)}",
        lambda client: client.snapshot(timeout=timeout_on(device)),
        lambda _: any(path.stat().st_size > rows * 64 * 4 for path in data.rglob("*.safetensors")),
        lambda: table.put([0], np.ones((1, 64))),  # A snapshot saves only the changed tables.
    )


def _drop(db: hotrows.Client) -> None:
    if TABLE in db.tables():
        db.drop_table(TABLE)


def load(db: hotrows.Client, device: str) -> HeavyRequest:
    rows = known_rows.rows_of(np.arange(scaled(2_000_000)), 64)
    sample = np.arange(0, len(rows), 997)
    return HeavyRequest(
        f"load {_megabytes(len(rows))}",
        lambda client: client.load(TABLE, rows, progress=False, timeout=timeout_on(device)),
        lambda table: np.array_equal(table[sample], rows[sample]),
        lambda: _drop(db),
    )


def create(db: hotrows.Client, rows: int, placement: Placement) -> HeavyRequest:
    rows, init = scaled(rows), hotrows.Uniform(1, 2)
    return HeavyRequest(
        f"create {_megabytes(rows)} on the {placement}",
        lambda client: client.create_table(
            TABLE, dim=64, num_rows=rows, init=init, placement=placement
        ),
        lambda table: len(table) == rows and (table[[0, rows - 1]] >= 1).all(),
        lambda: _drop(db),
    )


def growth(db: hotrows.Client) -> HeavyRequest:
    # An odd multiplier keeps the keys distinct modulo 2^64.
    keys = np.arange(100 * scaled(100_000), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    parts = keys.reshape(100, -1)
    rows = np.ones((parts.shape[1], 32), np.float32)

    def grow(client: hotrows.Client) -> hotrows.Table:
        table = client.create_table(TABLE, dim=32)
        for part in parts:
            table.put(part, rows)
        return table

    return HeavyRequest(
        f"grow a table to {len(keys):,} keys in 100 puts, dim 32",
        grow,
        lambda table: len(table) == len(keys) and (table[parts[:, 0]] == 1).all(),
        lambda: _drop(db),
    )
