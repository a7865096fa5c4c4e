"""These tests check that a host table's cache follows the traffic, and changes no result."""

import numpy as np
import pytest

import hotrows
from hotrows import Adagrad, Normal, Put, Update
from support import counts_of, same_bits

ROWS, DIM = 20_000, 64


def hit_rate(db, table, ids):
    before = counts_of(db, table)
    table.lookup(ids)
    after = counts_of(db, table)
    hits, misses = (after[name] - before[name] for name in ("cache_hits", "cache_misses"))
    assert hits + misses == len(ids)
    return hits / len(ids)


def test_the_cache_follows_the_traffic(local):
    table = local.create_table(
        "t", dim=DIM, num_rows=ROWS, placement="host", cache_bytes=ROWS * DIM * 4 // 10
    )
    rng = np.random.default_rng(0)
    for hot in (np.arange(500), np.arange(500) * 32 + 777):
        assert hit_rate(local, table, hot) < 0.3
        for _ in range(200):
            table.lookup(np.concatenate([rng.choice(hot, 1500), rng.integers(ROWS, size=500)]))
        assert hit_rate(local, table, hot) > 0.95
    table.lookup(np.arange(ROWS))  # One pass over everything does not flush it.
    table.put([], [])
    assert hit_rate(local, table, hot) > 0.95


def test_a_cache_as_large_as_its_table_holds_it_all(local):
    table = local.create_table("t", dim=DIM, num_rows=1000, placement="host", cache_bytes=1 << 40)
    rates = [hit_rate(local, table, np.arange(1000)) for _ in range(300)]
    assert (rates[0], rates[-1]) == (0, 1)
    assert table.info().device_bytes < 1.1 * table.info().host_bytes


@pytest.mark.parametrize("budget", [0, 1, 300, 400, 1000, 1700, 123_457])
def test_a_cache_keeps_within_its_bytes(local, budget):
    table = local.create_table("t", dim=DIM, placement="host", cache_bytes=budget)
    table.put([5], np.ones((1, DIM)))
    assert counts_of(local, table)["cache_bytes"] <= budget
    rates = [hit_rate(local, table, [5] * 2000) for _ in range(200)]
    assert rates[-1] == (budget >= 400)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("dim", [3, 64])
@pytest.mark.parametrize("num_rows", [2000, None])
def test_the_cache_is_written_through(local, dtype, dim, num_rows):
    settings = {"dim": dim, "num_rows": num_rows, "dtype": dtype}
    settings |= {"init": Normal(1, 0), "optimizer": Adagrad(0.5)}
    plain = local.create_table("plain", **settings)
    cached = local.create_table("cached", **settings, placement="host", cache_bytes=300 * dim * 4)
    rng = np.random.default_rng(0)
    for turn in range(150):
        ids = (rng.zipf(1.2, (60, 5)) + 500 * (turn // 50)) % 2000
        assert same_bits(cached.lookup(ids).rows, plain.lookup(ids).rows)
        assert same_bits(cached.pool(ids).rows, plain.pool(ids).rows)
        values, names = rng.normal(size=(60, dim)), ("plain", "cached")
        local.write([(Put, Update)[turn % 2](name, ids[:, 0], values) for name in names])
        if num_rows is None and turn % 5 == 0:
            local.write([hotrows.Delete(name, ids[:20, 1]) for name in names])
    assert counts_of(local, cached)["cache_hits"] > 10_000
    assert same_bits(cached.to_numpy()[1], plain.to_numpy()[1])


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 128), ("float16", 255), ("int8", 500)])
def test_large_reads_of_a_large_table(local, dtype, dim):
    settings = {"dim": dim, "dtype": dtype, "init": hotrows.Uniform(-1, 1, seed=0)}
    local.create_table("t", num_rows=550_000, placement="host", cache_bytes=8 << 20, **settings)
    oracle = local.create_table("oracle", **settings)  # Empty, so it computes the same rows.
    rng = np.random.default_rng(0)
    for ids in (rng.integers(550_000, size=(2, 1100, 31)), rng.zipf(1.2, (2, 1100, 31)) % 550_000):
        rows, pooled = local.read([hotrows.Lookup("t", ids[0]), hotrows.Pool("t", ids[1])])
        assert same_bits(rows.rows, oracle.lookup(ids[0]).rows)
        assert same_bits(pooled.rows, oracle.pool(ids[1]).rows)


def test_a_cache_that_does_not_fit(local):
    with pytest.raises(hotrows.OutOfMemory, match="for its cache.*smaller cache_bytes"):
        local.create_table("t", dim=4096, placement="host", cache_bytes=1 << 50)
    assert local.tables() == []


def test_a_gpu_table_that_does_not_fit_points_to_the_ways_out(local, device):
    with pytest.raises(hotrows.OutOfMemory, match="dtype='int8'") as caught:
        local.create_table("t", dim=128, num_rows=10**11)
    for way in ("placement='host'", "cache_bytes="):
        assert (way in str(caught.value)) == (device == "cuda")
