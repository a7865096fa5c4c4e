"""These tests check the results of reads that have long bags or run in several slices."""

import numpy as np
import pytest

from hotrows import SGD, Features, InvalidRequest, KeyNotFound, Lookup, Normal, Pool
from support import make, need_gpu, same_bits

ORDINARY, SEGMENT = 4096, 1024
ROWS = 500
KINDS = {
    "dense": {"num_rows": ROWS},
    "half": {"num_rows": ROWS, "dtype": "float16"},
    "int8": {"num_rows": ROWS, "dtype": "int8"},
    "absent keys": {},
    "cached": {"num_rows": ROWS, "placement": "host", "cache_bytes": 8192},
}
LENGTHS = [3, ORDINARY, 0, ORDINARY + 1, 10 * SEGMENT, 7, 3 * ORDINARY + 5, 0]


def in_order(rows):
    return np.cumsum(rows, axis=0, dtype=np.float32)[-1]


def pooled(rows, ids, mode="sum", weights=None, padding=-1):
    """Return the result of one bag, in the order of sums that docs/numerics.md gives."""
    counted = ids != padding
    if not counted.any():
        return np.zeros(rows.shape[1], np.float32)
    if mode == "max":
        return rows[np.unique(ids[counted])].max(axis=0)
    factors = counted * (np.float32(1) if weights is None else weights)
    step = len(ids) if len(ids) <= ORDINARY else SEGMENT
    spans = [slice(at, at + step) for at in range(0, len(ids), step)]
    total = in_order([in_order(rows[ids[span]] * factors[span, None]) for span in spans])
    return total / np.float32(counted.sum()) if mode == "mean" else total


def all_pooled(rows, ids, lengths, weights=None, **options):
    ends = np.cumsum(lengths)[:-1]
    bag_weights = [None] * len(lengths) if weights is None else np.split(weights, ends)
    bags = zip(np.split(ids, ends), bag_weights, strict=True)
    return np.stack([pooled(rows, bag, weights=w, **options) for bag, w in bags])


def random_table(db, dim, name="T", **settings):
    table = db.create_table(name, dim=dim, init=Normal(1), **settings)
    return table, table.lookup(np.arange(ROWS)).rows


def draw(count, seed=0):
    return np.random.default_rng(seed).integers(0, ROWS, count)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("table_kind", KINDS)
def test_a_long_bag_is_summed_in_segments_and_an_ordinary_one_in_order(local, table_kind, mode):
    table, rows = random_table(local, 12, **KINDS[table_kind])
    ids = draw(sum(LENGTHS))
    ids[-3 * SEGMENT : -SEGMENT] = 9  # A whole segment is padding.
    weights = np.random.default_rng(1).standard_normal(len(ids), np.float32)
    options = {"weights": weights} if mode == "weighted" else {"mode": mode}
    result = table.pool(ids, lengths=LENGTHS, padding_id=9, **options)
    assert same_bits(result.rows, all_pooled(rows, ids, LENGTHS, padding=9, **options))


def test_long_bags_of_one_size_work_through_every_interface(db):
    table, rows = random_table(db, 5, num_rows=ROWS)
    ids = draw(3 * 50_001).reshape(3, -1)
    assert same_bits(table.pool(ids).rows, np.stack([pooled(rows, bag) for bag in ids]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_long_bag_of_only_padding_is_zeros(local, mode):
    table = make(local, [[-1, -2]])
    assert not table.pool(np.full((2, 9000), 7), padding_id=7, mode=mode).rows.any()


def test_a_long_bag_that_overflows_the_dtype_of_the_result_is_rejected(local):
    make(local, [[10]])

    def pool_as_float16(count):
        return local.read([Features(["T"], np.zeros(count, int), [[count]], dtype="float16")])[0]

    assert pool_as_float16(6000).rows == 60_000
    with pytest.raises(InvalidRequest, match=r"bag at position 0 .* out of range for float16"):
        pool_as_float16(7000)


@pytest.mark.parametrize(
    "lengths",
    [[200_000], [50] * 4000, [5000] * 40, [1] * 30_000 + [140_000, 0] + [100] * 300],
    ids=["one bag", "ordinary bags", "long bags", "both"],
)
@pytest.mark.parametrize("mode", ["mean", "max", "weighted"])
def test_slices_do_not_change_the_result_of_a_pool(local, lengths, mode):
    """200,000 ids of a host table of dim 256 take at least three slices on either backend."""
    table, rows = random_table(local, 256, num_rows=ROWS, placement="host")
    ids = draw(sum(lengths))
    weights = np.random.default_rng(1).standard_normal(len(ids), np.float32)
    options = {"weights": weights} if mode == "weighted" else {"mode": mode}
    result = table.pool(ids, lengths=lengths, padding_id=3, **options)
    assert same_bits(result.rows, all_pooled(rows, ids, lengths, padding=3, **options))


def test_a_sliced_read_of_several_ops_keeps_each_result_and_its_found_flags(local):
    _, host = random_table(local, 256, "host", num_rows=ROWS, placement="host")
    words = local.create_table("words", dim=256, key_type="string", init=Normal(1))
    words.put([str(n) for n in range(0, ROWS, 2)], host[::2])
    ids, texts = draw(120_000), np.array([str(n) for n in range(ROWS)], object)
    looked, empty, strings, features = local.read(
        [
            Lookup("host", ids + (ids == 5) * ROWS, missing="skip"),
            Pool("host", [], lengths=[0, 0]),
            Lookup("words", texts[ids]),
            Features(["host", "host"], ids, lengths=[[59_000, 1000], [0, 60_000]]),
        ]
    )
    assert same_bits(looked.rows, np.where((ids != 5)[:, None], host[ids], 0))
    assert (looked.found == (ids != 5)).all() and not empty.rows.any()
    assert (
        same_bits(strings.rows, words.lookup(texts).rows[ids])
        and (strings.found == (ids % 2 == 0)).all()
    )
    expected = all_pooled(host, ids, [59_000, 1000, 0, 60_000]).reshape(2, 2, -1)
    assert same_bits(features.rows, expected.swapaxes(0, 1))


def test_a_sliced_read_reports_its_first_absent_key_and_counts_them_all(local):
    table = local.create_table("T", dim=256, placement="host")
    table.put(np.arange(ROWS), np.ones((ROWS, 256)))
    ids = draw(200_000)
    ids[[150_001, 199_999]] = 1000, 1001
    with pytest.raises(KeyNotFound, match=r"key 1000 at position 150001 .* 1 more"):
        table.pool(ids.reshape(-1, 100), missing="error")


def test_a_pool_of_millions_of_ids_by_lane_matches_one_in_process(local, remote):
    ids, lengths = draw(6_000_000), [5_000_000] + [1000] * 1000
    results = [
        random_table(db, 96, num_rows=ROWS)[0].pool(ids, lengths=lengths).rows
        for db in (local, remote)
    ]
    assert same_bits(*results)
    rows = local.table("T")[np.arange(ROWS)]
    assert same_bits(results[0][-1], pooled(rows, ids[-1000:]))
    exact = np.bincount(ids[:5_000_000], minlength=ROWS) @ rows.astype(np.float64)
    assert np.allclose(results[0][0], exact, rtol=1e-4, atol=1)


@pytest.mark.parametrize("lengths", [LENGTHS, [50] * 4000, [0] * 1_500_000 + [200_000, 1]])
def test_lengths_on_the_gpu_give_the_same_long_bags_and_slices(local, device, lengths):
    if device == "cpu":
        pytest.skip("only a GPU takes arrays in its memory")
    need_gpu()
    cupy = pytest.importorskip("cupy")
    table, _ = random_table(
        local, 256 if len(lengths) < 10_000 else 4, num_rows=ROWS, placement="host"
    )
    ids, lengths = draw(sum(lengths)), np.array(lengths)
    on_gpu = table.pool(cupy.asarray(ids), lengths=cupy.asarray(lengths), mode="mean")
    assert same_bits(on_gpu.rows.get(), table.pool(ids, lengths=lengths, mode="mean").rows)


def test_the_mean_of_a_long_bag_divides_its_gradient_by_the_ids_that_count(local):
    table = make(local, np.zeros((3, 1)), optimizer=SGD(lr=1))
    ids = np.concatenate([[2, 0, 0], np.tile([0, 1, 0, 0], 2**16), [0]])
    gradients = np.array([[-3], [-8], [-1]], np.float32)
    bags = Pool("T", ids, lengths=[3, 2**18, 1], mode="mean", padding_id=0)
    local.write([bags.backward(gradients)])
    assert table[[0, 1, 2]].tolist() == [[0], [8], [3]]


def test_a_write_of_more_blocks_than_one_kernel_has_changes_every_row(local):
    table = local.create_table("T", dim=509, num_rows=100_000, optimizer=SGD(lr=1))
    ids = np.arange(100_000)
    gradients = -np.arange(1, 1001, dtype=np.float32)[:, None].repeat(509, 1)
    local.write([Pool("T", ids.reshape(1000, 100)).backward(gradients)])
    assert (table[ids] == (ids // 100 + 1)[:, None]).all()


def test_a_large_table_gets_the_initial_row_of_every_id(local):
    settings = {"dim": 64, "init": Normal(1, seed=4)}
    dense = local.create_table("dense", num_rows=1_000_000, placement="host", **settings)
    ids = np.arange(0, 1_000_000, 37)
    assert same_bits(dense[ids], local.create_table("keyed", **settings).lookup(ids).rows)


def test_a_request_over_the_limit_on_work_is_rejected_with_the_limit(db):
    table = db.create_table("T", dim=16384, num_rows=100)
    bag = np.zeros((1, 2**22 + 1), np.int32)
    with pytest.raises(InvalidRequest, match=r"over the limit of 2\^36 for one read"):
        table.pool(bag)
    with pytest.raises(InvalidRequest, match=r"over the limit of 2\^36 for one read"):
        table.search(Pool("T", bag))
    gradient = np.ones((1, 16384), np.float32)
    with pytest.raises(InvalidRequest, match=r"over the limit of 2\^34 for one write"):
        db.write([Pool("T", bag[:, : 2**19 + 1]).backward(gradient)] * 2)
    assert not table[0].any()


def test_a_search_over_the_limit_on_work_is_rejected_with_the_limit(local):
    table = local.create_table("T", dim=1, num_rows=2**25, dtype="float16")
    with pytest.raises(InvalidRequest, match=r"8388609 queries .* over the limit of 2\^48"):
        table.search(np.ones((2**23 + 1, 1), np.float32), k=1)
