"""These tests check what a search finds in each kind of table."""

import numpy as np
import pytest
from search_support import METRICS, check, draw_queries

import hotrows
from support import make, same_bits

DTYPES = ["float32", "float16", "bfloat16", "int8"]
LAYOUTS = {
    "dense": {},
    "int64": {"key_type": "int64"},
    "uint64": {"key_type": "uint64"},
    "string": {"key_type": "string"},
    "host": {"placement": "host"},
    "cached": {"placement": "host", "cache_bytes": 1 << 16, "key_type": "int64"},
}


def fill(db, layout, rows, rng, **settings):
    """Return the table, and the key of each row."""
    settings |= LAYOUTS[layout]
    keys = np.arange(len(rows))
    if (key_type := settings.get("key_type")) is None:
        settings["num_rows"] = len(rows)
    else:
        keys = rng.integers(2**64, size=len(rows), dtype=np.uint64)
        if key_type == "string":
            keys = np.array([f"{'aZé語'[key % 4]}{key:x}" for key in keys.tolist()], object)
        else:
            keys = keys.view(key_type)
    table = db.create_table(f"t{len(db.tables())}", dim=rows.shape[1], **settings)
    table.put(keys, rows)
    return table, keys


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_search_matches_brute_force(local, layout, dtype):
    rng = np.random.default_rng(0)
    table, keys = fill(local, layout, rng.standard_normal((1500, 24)), rng, dtype=dtype)
    queries = draw_queries(rng, 11, 24)
    table.lookup(np.tile(keys[:50], 20))  # These lookups fill the cache of a host table.
    for metric in METRICS:
        best = check(table, queries, 20, metric).keys
        check(table, queries, 20, metric, [row[: 2 * q : 2] for q, row in enumerate(best)])
    if "key_type" in LAYOUTS[layout]:
        table.delete(keys[100:])
        table.put(keys[:130], rng.standard_normal((130, 24)))
        for metric in METRICS:
            assert (check(table, queries, 1024, metric).counts == 130).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 3, 8, 36, 72, 301, 16384])
def test_search_is_correct_for_any_dim(local, dim, dtype):
    rng = np.random.default_rng(dim)
    table = make(local, rng.standard_normal((41, dim)), dtype=dtype)
    for metric in METRICS:
        check(table, draw_queries(rng, 9 if dim < 1000 else 2, dim), 7, metric)


@pytest.mark.parametrize(("layout", "dtype"), [("dense", "float16"), ("int64", "float32")])
def test_a_large_table_and_many_queries(local, layout, dtype):
    rng = np.random.default_rng(1)
    table, _ = fill(local, layout, rng.integers(-9, 10, (40_000, 8)), rng, dtype=dtype)
    queries, contents = rng.integers(-9, 10, (70, 8)), table.to_numpy()
    check(table, queries, 100, "dot", exact=True, contents=contents)
    check(table, queries[:11], 5, "cosine", contents=contents)
    for k in (1, 1024):
        check(table, queries[:3], k, "l2", exact=True, contents=contents)
        check(table, queries[:3], k, "cosine", contents=contents)


@pytest.mark.parametrize("layout", ["dense", "int64", "uint64", "string"])
def test_ties_break_by_key(local, layout):
    rng = np.random.default_rng(2)
    table, _ = fill(local, layout, rng.integers(2, size=(9000, 2)), rng)
    queries, contents = [[1, 1], [0, 0], [1, -1]], table.to_numpy()
    for k in (1, 30, 1024):
        check(table, queries, k, "dot", exact=True, contents=contents)
    check(table, queries, 30, "l2", [contents[0][:40:2]] * 3, exact=True, contents=contents)


@pytest.mark.parametrize("copies", [2, 16, 17, 100, 1024, 1025])
def test_strings_that_tie_in_runs_of_any_length(local, copies):
    rng = np.random.default_rng(copies)
    table, _ = fill(local, "string", np.arange(2200)[:, None] // copies, rng)
    contents = table.to_numpy()
    for k in (1, 9, 1023):
        check(table, [[1], [-1], [0], [1]], k, "dot", exact=True, contents=contents)


def test_equal_queries_that_tie_leave_different_keys_out(local):
    rng = np.random.default_rng(7)
    table, _ = fill(local, "string", rng.integers(2, size=(2400, 1)), rng)
    keys, rows = contents = table.to_numpy()
    # Leaving out all of the best rows moves the tie to the next score.
    exclude = [[], keys[:3], keys[1:50:2]] * 22 + [keys[rows[:, 0] == 1]] * 2 + [keys[5:]] * 2
    queries = np.array([[0], [1]] * 35)
    hits = check(table, queries, 5, "dot", exclude, exact=True, contents=contents)
    make(local, [[0], [1]], "users")
    looked_up = table.search(hotrows.Lookup("users", queries[:, 0]), k=5, exclude=exclude)
    assert looked_up.keys.tolist() == hits.keys.tolist()


@pytest.mark.parametrize("metric", METRICS)
def test_a_fresh_table_gives_its_first_keys(local, metric):
    table = local.create_table("t", dim=8, num_rows=300_000, dtype="float16")
    hits = table.search(-np.ones((2, 8)), k=50, metric=metric, exclude=[[], [0]])
    assert hits.keys.tolist() == [list(range(50)), list(range(1, 51))]
    assert same_bits(hits.scores, np.full((2, 50), 8 if metric == "l2" else 0, np.float32))


def test_the_order_of_the_rows_does_not_matter(local):
    count = 600_000
    rising = np.arange(count)
    # Even samples of the table miss nearly all of the good rows: those in runs of a prime number.
    prime = np.ones(count // 32, bool)
    for factor in range(2, 140):
        prime[2 * factor :: factor] = False
    prime[:140] = False
    table = make(local, np.stack([rising, rising * np.repeat(prime, 32)], axis=1))
    contents = table.to_numpy()
    for k in (3, 1024):
        check(table, [[1, 0], [-1, 0], [0, 1]], k, "dot", exact=True, contents=contents)


def test_long_lists_to_leave_out(local):
    table = make(local, np.arange(100_000)[:, None])
    everything = np.random.default_rng(3).permutation(100_000)
    exclude = [everything[everything >= 10], everything, np.array([-1, 10**12, 99_999, 99_999])]
    hits = check(table, np.ones((3, 1)), 20, "dot", exclude, exact=True)
    assert hits.counts.tolist() == [10, 0, 20]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
def test_bits_depend_on_no_slot_and_on_no_other_query(local, dtype, metric):
    rng = np.random.default_rng(4)
    rows, queries = rng.standard_normal((9000, 40)), rng.standard_normal((67, 40))
    dense = make(local, rows, dtype=dtype)
    keyed = local.create_table("keyed", dim=40, dtype=dtype)
    order = rng.permutation(len(rows))
    keyed.put(order, rows[order])
    together = dense.search(queries, k=10, metric=metric)
    for table, part in ((keyed, slice(None)), (dense, slice(13, 14)), (keyed, slice(60, 66))):
        hits = table.search(queries[part], k=10, metric=metric)
        assert same_bits(hits.keys, together.keys[part])
        assert same_bits(hits.scores, together.scores[part])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_is_at_no_distance_from_itself(local, dtype):
    rows = 100 + np.random.default_rng(5).standard_normal((200, 64))
    table = make(local, rows, dtype=dtype)
    hits = table.search(hotrows.Lookup("T", np.arange(200)), k=2, metric="l2")
    assert hits.keys[:, 0].tolist() == list(range(200))
    assert same_bits(hits.scores[:, 0], np.zeros(200, np.float32)) and (hits.scores[:, 1] > 0).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_cosine_of_zeros_is_zero(local, dtype):
    table = make(local, np.eye(8)[[0, 0, 0, 0]] * [[-2], [0], [4], [0]], dtype=dtype)
    hits = table.search(np.eye(8)[[0, 0]] * [[1], [0]], k=4, metric="cosine")
    assert hits.keys.tolist() == [[2, 1, 3, 0], [0, 1, 2, 3]]
    assert hits.scores.tolist() == [[1, 0, 0, -1], [0, 0, 0, 0]]


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_queries_of_any_magnitude(local, dtype, scale):
    rng = np.random.default_rng(6)
    table = make(local, rng.standard_normal((100, 16)), dtype=dtype)
    for metric in ("dot", "cosine"):
        check(table, draw_queries(rng, 3, 16) * np.float32(scale), 10, metric)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_score_that_overflows_is_refused(local, dtype):
    big = 2.0**100
    rows = np.eye(8)[[0] * 40] * np.arange(40)[:, None]
    rows[33] = [-big, -big, big, big, big, 0, 0, 0]
    table = make(local, rows, dtype=dtype)
    # Under the first query it is the best row, though its sum overflows downwards at first.
    for query, metric in ((np.full(8, big), "dot"), (-rows[33], "dot"), (np.ones(8), "cosine")):
        with pytest.raises(hotrows.InvalidRequest, match="key 33 for query 0 overflows") as caught:
            table.search(query, k=1, metric=metric)
        assert caught.value.reason == "VALUE_OUT_OF_RANGE"
        assert table.search(query, k=1, metric=metric, exclude=[33]).counts.tolist() == [1]
    # A distance that overflows is sure to be the worst, so it matters only if it is returned.
    assert 33 not in table.search(np.ones(8), k=39, metric="l2").keys
    with pytest.raises(hotrows.InvalidRequest, match="key 33 for query 0 overflows"):
        table.search(np.ones(8), k=40, metric="l2")
