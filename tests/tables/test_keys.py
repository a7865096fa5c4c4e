"""These tests check the behaviour that is particular to keyed tables."""

import numpy as np
import pytest

from hotrows import (
    SGD,
    Adagrad,
    Adam,
    Delete,
    InvalidRequest,
    KeyNotFound,
    Lookup,
    Normal,
    Pool,
    Put,
    RowwiseAdagrad,
    Uniform,
    Update,
)
from support import contents, make, same_bits


def test_no_key_is_reserved(db):
    table = db.create_table("t", dim=1)
    keys = [0, -1, -2, -3, -(2**63)]
    table.put(keys, [[1], [2], [3], [4], [5]])
    result = table.lookup(keys)
    assert (table.info().size, result.found.all()) == (5, True)
    assert result.rows.tolist() == [[1], [2], [3], [4], [5]]
    assert table[[2**64 - 1, 2**63]].tolist() == [[2], [5]]
    assert table.pool([keys]).rows.tolist() == [[15]]
    assert table.pool([keys], padding_id=2**64 - 1).rows.tolist() == [[13]]


def test_keys_that_differ_only_in_their_high_bits(db):
    table = db.create_table("t", dim=1)
    numbers = np.arange(100_000)
    for part in np.split(numbers, 100):
        table.put(part << 32, part[:, None])
    assert table.info().size == 100_000
    assert (table[numbers << 32] == numbers[:, None]).all()


def test_an_absent_key_reads_as_its_initial_row_and_is_not_added(db):
    table = db.create_table("t", dim=2)
    table.put([5], [[2, 6]])
    result = table.lookup([5, 9])
    assert (result.rows.tolist(), result.found.tolist()) == ([[2, 6], [0, 0]], [True, False])
    assert table.pool([[5, 9]], mode="mean").rows.tolist() == [[1, 3]]
    assert table.pool([[5, 9]], mode="mean", missing="skip").rows.tolist() == [[2, 6]]
    assert table.info().size == 1


def test_deleted_keys_leave_no_trace(db):
    table = db.create_table("t", dim=1)
    table.put(range(500), np.ones((500, 1)))
    table.delete(range(0, 500, 2))
    table.put(range(1, 500, 2), np.full((250, 1), 9))
    assert table.info().size == 250
    keys, rows = table.to_numpy()
    assert (keys.tolist(), rows.tolist()) == (list(range(1, 500, 2)), [[9]] * 250)


@pytest.mark.parametrize("key_type", ["int64", "uint64"])
def test_a_list_of_large_keys_is_exact(db, key_type):
    table = db.create_table("t", dim=1, key_type=key_type)
    table.put([7, 2**63 + 1, 2**63 + 2], [[1], [2], [3]])
    keys, _ = table.to_numpy()
    shift = 2**64 if key_type == "int64" else 0
    assert keys.dtype == key_type and keys.tolist() == sorted(keys.tolist())
    assert contents(table) == {7: [1], 2**63 + 1 - shift: [2], 2**63 + 2 - shift: [3]}


@pytest.mark.parametrize(
    ("key_type", "dtype"), [("int64", "i8"), ("uint64", "u8"), ("string", "O")]
)
def test_an_empty_keyed_table_can_be_used(db, key_type, dtype):
    table = db.create_table("t", dim=3, key_type=key_type)
    table.put([], [])
    table.update([], [])
    table.delete([])
    keys, rows = table.to_numpy()
    assert (keys.shape, keys.dtype, rows.shape) == ((0,), dtype, (0, 3))
    assert table.lookup([]).rows.shape == (0, 3)
    assert table.pool([[], []]).rows.tolist() == [[0, 0, 0]] * 2
    info = table.info()
    assert (info.size, info.num_rows, info.key_type) == (0, None, key_type)


def test_missing_error_names_the_first_absent_key_and_changes_nothing(db):
    table = db.create_table("t", dim=1)
    table.put(range(3000), np.ones((3000, 1)))
    ids = np.arange(3000)
    ids[[1700, 2900]] = -5, 9999
    message = r"table 't': key -5 at position 1700 is absent \(as are 1 more\)"
    strict = Pool("t", ids, lengths=[3000], missing="error")
    for call in (
        lambda: table[ids],
        lambda: db.read([Lookup("t", [77777]), strict]),
        lambda: db.write([Update("t", [77777], [[1]]), strict.backward([[1]])]),
    ):
        with pytest.raises(KeyNotFound, match=message) as caught:
            call()
        assert isinstance(caught.value, KeyError)
    assert contents(table) == {key: [1] for key in range(3000)}
    assert table.info().steps == 0
    padded = table.pool([[0, -5]], padding_id=-5, missing="error")
    assert (padded.rows.tolist(), padded.found.tolist()) == ([[1]], [True, False])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("init", [Normal(0.5, 3), Uniform(-1, 2, 3)], ids=str)
@pytest.mark.parametrize("dim", [3, 16])
def test_an_absent_key_reads_as_a_dense_tables_initial_row(db, dtype, init, dim):
    dense = db.create_table("dense", dim=dim, num_rows=60, dtype=dtype, init=init)
    keyed = db.create_table("keyed", dim=dim, dtype=dtype, init=init)
    rng = np.random.default_rng(0)
    held, rows = np.arange(0, 50), rng.normal(size=(50, dim))
    dense.put(held, rows)
    keyed.put(held, rows)
    ids = rng.integers(60, size=(40, 21))
    for wanted in ("float32", "float16"):
        assert same_bits(keyed.lookup(ids, dtype=wanted).rows, dense.lookup(ids, dtype=wanted).rows)
    for options in ({"mode": "max"}, {"mode": "mean", "padding_id": 55}, {"weights": ids / 7}):
        assert same_bits(keyed.pool(ids, **options).rows, dense.pool(ids, **options).rows)
    assert (keyed.lookup(ids).found == (ids < 50)).all()
    assert not keyed.lookup([59], missing="skip").rows.any()
    assert keyed.info().size == 50


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1, weight_decay=0.1), Adagrad(initial_accumulator_value=2), RowwiseAdagrad(), Adam()],
    ids=str,
)
def test_training_from_empty_gives_a_dense_tables_bits(db, dtype, optimizer):
    settings = {"dim": 12, "dtype": dtype, "init": Normal(1, 5), "optimizer": optimizer}
    dense = db.create_table("dense", num_rows=5000, **settings)
    keyed = db.create_table("keyed", **settings)
    rng = np.random.default_rng(0)
    for count in (1, 40, 700, 30_000, 5):
        ids, grads = rng.zipf(1.1, count) % 5000, rng.normal(size=(count, 12))
        db.write([Update("dense", ids, grads), Update("keyed", ids, grads)])
    assert same_bits(keyed.lookup(range(5000)).rows, dense[range(5000)])


def test_padding_and_skipped_keys_are_not_added(db):
    table = db.create_table("t", dim=1, optimizer=SGD(1))
    db.write([Pool("t", [[1, 0, 2, 0]], padding_id=0, mode="mean").backward([[4]])])
    db.write([Pool("t", [[1, 3]], missing="skip", mode="mean").backward([[4]])])
    assert contents(table) == {1: [-6], 2: [-2]}


def test_a_put_keeps_state_and_a_delete_drops_it(db):
    table = db.create_table("t", dim=1, optimizer=Adagrad(1))
    table.update([1, 2], [[4], [4]])
    table.delete([2, 2, 99])
    table.put([1, 3], [[0], [0]])  # Key 3 takes the slot that key 2 had.
    table.update([1, 2, 3], [[3], [3], [3]])
    assert contents(table) == {1: [pytest.approx(-0.6)], 2: [-1], 3: [-1]}


def test_slots_are_reused(db):
    table = db.create_table("t", dim=4)
    table.put(range(1000), np.ones((1000, 4)))
    before = table.info()
    for turn in range(1, 40):
        table.delete(np.arange(500) + 500 * (turn - 1))
        table.put(np.arange(500) + 500 * (turn + 1), np.full((500, 4), turn))
    assert table.info() == before
    assert contents(table) == {key: [key // 500 - 1] * 4 for key in range(19_500, 20_500)}


def test_what_a_delete_rejects(db):
    make(db)
    keyed = db.create_table("k", dim=2)
    keyed.put([1], [[1, 1]])
    with pytest.raises(InvalidRequest, match="dense table always has all its rows"):
        db.write([Delete("k", [1]), Delete("T", [0])])
    with pytest.raises(InvalidRequest, match="send the delete and the put as two writes"):
        db.write([Delete("k", [1]), Put("k", [2], [[1, 1]])])
    assert contents(keyed) == {1: [1, 1]}


def test_len_and_in(local):
    numbers = local.create_table("n", dim=1)
    words = local.create_table("w", dim=1, key_type="string")
    local.write([Put("n", [42, -1], [[1], [1]]), Put("w", ["42"], [[1]])])
    assert (len(numbers), len(words)) == (2, 1)
    assert 42 in numbers and 2**64 - 1 in numbers and 43 not in numbers
    assert "42" in words and "" not in words
