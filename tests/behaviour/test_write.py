"""These tests check puts and updates: their optimizers, rounding, atomicity and errors."""

import numpy as np
import pytest

from hotrows import (
    SGD,
    Adagrad,
    Adam,
    InvalidRequest,
    KeyNotFound,
    Lookup,
    NotFound,
    Pool,
    Put,
    RowwiseAdagrad,
    Update,
)
from support import T, make, rows_of, same_bits


def test_the_last_duplicate_of_a_put_wins(db):
    table = make(db)
    ids = np.arange(5000) % 3
    table.put(ids, np.arange(10_000).reshape(-1, 2))
    assert rows_of(table) == [[9996, 9997], [9998, 9999], [9994, 9995], [7, 8]]
    db.write([Put("T", [0, 1], [[1, 1], [2, 2]]), Put("T", 0, [3, 3])])
    assert rows_of(table)[:2] == [[3, 3], [2, 2]]


@pytest.mark.floats
def test_gradients_are_summed_and_then_take_one_step(db):
    table = make(db, optimizer=Adagrad(lr=0.1))
    table.update([1, 1], [[1, 2], [3, -2]])
    np.testing.assert_allclose(table[1], [2.9, 4], atol=1e-6)
    # The state is [16, 0], and a put keeps it, so this step is 0.1 * [3/5, 3/3].
    table.put([1], [[0, 0]])
    table.update([1], [[3, 3]])
    np.testing.assert_allclose(table[1], [-0.06, -0.1], atol=1e-6)


@pytest.mark.floats
def test_rowwise_adagrad_keeps_the_mean_of_the_squares(db):
    table = make(db, optimizer=RowwiseAdagrad(lr=0.1))
    table.update([0], [[3, -4]])
    np.testing.assert_allclose(table[0], [0.915147, 2.113137], atol=1e-6)
    table.put([0], [[0, 0]])
    table.update([0], [[5, 0]])  # The state was 12.5, and is now 25.
    np.testing.assert_allclose(table[0], [-0.1, 0], atol=1e-6)


@pytest.mark.floats
def test_adam_counts_the_tables_steps(db):
    table = make(db, optimizer=Adam(lr=0.1))
    table.update([0], [[1, 1]])
    table.update([1], [[1, 1]])
    expected = [[0.9, 1.9], [2.925587, 3.925587], *T[2:]]
    np.testing.assert_allclose(rows_of(table), expected, atol=1e-6)


@pytest.mark.parametrize("optimizer", [SGD, Adagrad, RowwiseAdagrad, Adam])
@pytest.mark.floats
def test_huge_gradients_stay_finite_with_and_without_weight_decay(db, optimizer):
    for name, settings in (("a", {}), ("b", {"weight_decay": 3e38})):
        table = make(db, name=name, optimizer=optimizer(0.1, **settings))
        for grad in (1e20, 1e20, -3e38, 3e38):
            table.update([0], [[grad, 1]])
            assert np.isfinite(rows_of(table)).all()
        before = table[0]
        table.update([0], [[1, 1]], lr=0)  # With a state of inf or NaN, this would give NaN.
        assert same_bits(table[0], before)


@pytest.mark.floats
def test_100_000_gradients_for_one_id_are_summed_exactly(db):
    table = make(db, optimizer=SGD(lr=2**-10))
    table.update(np.full(100_000, 2), np.tile([1, -1], (100_000, 1)))
    assert rows_of(table) == [[1, 2], [3, 4], [-92.65625, 103.65625], [7, 8]]


@pytest.mark.heavy
def test_small_steps_move_a_float16_row(db):
    table = make(db, [[1]], dtype="float16", optimizer=SGD(lr=1))
    for _ in range(1000):
        table.update([0], [[0.0001]])
    assert table[0][0] == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [("float16", 1.5, 2**-10), ("float16", -(2**-20), 2**-24), ("bfloat16", -1.5, 2**-7)],
)
def test_rounding_is_unbiased_over_keys_columns_and_steps(db, dtype, start, spacing):
    table = make(db, np.full((200, 200), start), dtype=dtype, optimizer=SGD(lr=1))
    ids, moved = np.arange(200), []
    for _ in range(2):
        table.put(ids, np.full((200, 200), start))
        table.update(ids, np.full((200, 200), spacing / 4))
        moved.append((start - table[ids]) / spacing)
        assert set(np.unique(moved[-1])) == {0, 1}
        assert moved[-1].mean() == pytest.approx(0.25, abs=0.01)
        for axis in (0, 1):
            assert np.abs(moved[-1].mean(axis) - 0.25).max() < 0.15
    assert (moved[0] * moved[1]).mean() == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e39])
@pytest.mark.floats
def test_a_non_finite_value_rejects_the_write(db, bad):
    table = make(db, optimizer=Adagrad(lr=0.5))
    with pytest.raises(InvalidRequest, match="non-finite gradient at position 1"):
        table.update([0, 1], [[1, 1], [bad, 0]])
    with pytest.raises(InvalidRequest, match="non-finite value at position 1, column 1"):
        table.put([0, 1], [[1, 1], [0, bad]])
    with pytest.raises(InvalidRequest, match="non-finite weight at position 1"):
        db.write([Pool("T", [[0, 1]], weights=[[1, bad]]).backward([[1, 1]])])
    assert rows_of(table) == T
    assert (table.info().steps, table.info().state_bytes) == (0, 0)
    # This acts as a first step, which shows that the rejected write left the state unchanged.
    table.update([0], [[1, 1]])
    assert table[0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(("dtype", "value"), [("float16", 131072), ("bfloat16", 3.4e38)])
def test_a_value_beyond_the_dtype_rejects_the_write(db, dtype, value):
    table = make(db, dtype=dtype)
    with pytest.raises(InvalidRequest, match=f"position 1, column 0 is out of range for {dtype}"):
        table.put([0, 1], [[0, 0], [-value, 0]])
    assert rows_of(table) == T


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "optimizer",
    [
        Adagrad(lr=0.1),
        Adagrad(lr=3e38, eps=0),
        SGD(lr=1e10),
        RowwiseAdagrad(lr=0.1),
        Adam(lr=0.1, betas=(0, 0.999)),
        Adam(lr=3e38, betas=(0, 0), eps=0),
    ],
    ids=str,
)
@pytest.mark.floats
def test_a_table_stays_finite(db, dtype, optimizer):
    table = make(db, dtype=dtype, optimizer=optimizer)
    for _ in range(2):
        table.update([0], [[1e20, 1]])
    table.update([1] * 128, [[3e38, 0]] * 64 + [[-3e38, 1e-30]] * 64)
    db.write([Pool("T", [[2, 2]], weights=[[3e38, -3e38]]).backward([[3e38, 0]])])
    before = table[0]
    table.update([0], [[-1e20, 0]])  # If the state were infinite, this step would be zero or NaN.
    assert table[0][0] > before[0]
    assert np.isfinite(rows_of(table)).all()


@pytest.mark.floats
def test_ten_megabytes_each_way_in_one_step(db):
    table = db.create_table("t", dim=128, num_rows=10_000, optimizer=Adagrad(lr=0.5))
    ids = np.arange(20_000) % 10_000
    assert table[ids].nbytes == 10_240_000
    table.update(ids, np.ones((20_000, 128)))
    assert (table[ids] == -0.5).all()
    assert table.info().steps == 1


@pytest.mark.floats
def test_ops_on_one_table_count_as_one(db):
    table = make(db, optimizer=Adagrad(lr=1))
    db.write(
        [
            Update("T", [0], [[1, 1]]),
            Lookup("T", [0, 9], missing="skip").backward([[1, -4], [5, 5]], lr=1),
            Pool("T", [[0, 1]], mode="mean").backward([[2, 6]]),
        ]
    )
    assert rows_of(table) == [[0, 2], [2, 3], [5, 6], [7, 8]]
    assert table.info().steps == 1


@pytest.mark.floats
def test_versions_count_writes(db):
    table = make(db, optimizer=SGD(lr=1))
    first = table.update([0], [[1, 1]], lr=0.5)
    # With shards, the version is a tuple, and every shard's entry increases.
    assert np.array_equal(table.update([], []), np.add(first, 1))
    assert np.array_equal(table.put([], np.zeros((0, 2))), np.add(first, 2))
    assert np.array_equal(table.lookup([0]).version, np.add(first, 2))
    assert table[0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            Lookup("B", [4], missing="error").backward([[1, 1]]),
            (InvalidRequest, KeyNotFound),
            "op 1, table 'B': .*4'? at position 0",
        ),
        (Update("B", [0], [[1, np.nan]]), InvalidRequest, "non-finite"),
        (Update("B", [0], [[1, 1, 1]]), InvalidRequest, r"shape \[1, 3\], but need shape \[1, 2\]"),
        (Update("B", [0, 1], [[1, 1]]), InvalidRequest, "a row of dim 2 for each id"),
        (Update("B", [0], [[1], [1]]), InvalidRequest, r"need shape \[1, 2\]"),
        (Update("B", [0, 1], [[1, 1], [1]]), InvalidRequest, "do not form an array"),
        (Update("B", [0], [["1", "2"]]), InvalidRequest, "must be real numbers"),
        (Update("B", [0], [[1j, 2]]), InvalidRequest, "must be real numbers"),
        (Update("B", [0], [[1, 1]], lr=-1), InvalidRequest, "lr must be"),
        (Update("A", [0], [[1, 1]], lr=0.5), InvalidRequest, "one lr"),
        (Put("A", [0], [[1, 1]]), InvalidRequest, "one kind"),
        (Lookup("A", [0]), InvalidRequest, "write takes Put, Update and Delete"),
        (Update("C", [0], [[1, 1]]), NotFound, "no table 'C'"),
    ],
)
@pytest.mark.floats
def test_a_write_with_one_bad_op_changes_nothing(db, bad, error, message):
    a, b = make(db, name="A"), make(db, name="B")
    version = a.lookup([]).version
    with pytest.raises(error, match=message):
        db.write([Update("A", [0], [[1, 1]]), bad])
    assert (rows_of(a), rows_of(b), a.lookup([]).version) == (T, T, version)


def test_values_in_any_layout(db):
    table = make(db)
    values = np.arange(8.0).reshape(4, 2)
    for given in (
        np.asfortranarray(values, "f4"),
        values.astype(">f4"),
        values[::-1][::-1],
        values,
    ):
        table.put(range(4), np.zeros((4, 2)))
        table.put(range(4), given)
        assert rows_of(table) == values.tolist()


def tree_sum(terms):
    """Sum the terms in the order that docs/numerics.md specifies."""
    leaves = 1
    while leaves * 32 < len(terms):
        leaves *= 32
    total = np.zeros_like(terms[0])
    for at in range(0, len(terms), leaves):
        total = total + (terms[at] if leaves == 1 else tree_sum(terms[at : at + leaves]))
    return total


@pytest.mark.parametrize("dim", [3, 8])
@pytest.mark.floats
def test_a_sum_depends_on_neither_slots_nor_other_rows(db, dim):
    rng = np.random.default_rng(0)
    counts = [1, 2, 31, 32, 33, 34, 64, 65, 33, 1023, 1024, 1025, 1057, 32_768, 32_769, 40_000]
    owner = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    grads = rng.normal(size=(len(owner), dim)).astype("f4")
    expected = -np.array([tree_sum(grads[owner == row]) for row in range(len(counts))])
    for attempt in range(3):
        table = db.create_table(f"t{attempt}", dim=dim, num_rows=1000, optimizer=SGD(lr=1))
        slots = rng.permutation(1000)[: len(counts)]
        table.update(slots[owner], grads)
        assert same_bits(table[slots], expected)
