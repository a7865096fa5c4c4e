"""These tests check lookups: their ids, shapes, dtypes and errors."""

import ml_dtypes
import numpy as np
import pytest
import torch

import hotrows
from hotrows import InvalidRequest, Lookup, Pool
from support import QUICK, T, make, rows_of, same_bits


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3), (2, 0, 3), (1, 2, 2)])
def test_rows_have_the_shape_of_their_ids(db, shape):
    ids = np.arange(int(np.prod(shape))).reshape(shape) % 4
    result = make(db).lookup(ids)
    assert same_bits(result.rows, np.float32(T)[ids])
    assert same_bits(result.found, np.ones(shape, bool))
    assert result.rows.flags.writeable and result.rows.flags.aligned


def test_large_results_are_the_callers_own(db):
    table = make(db, np.ones((1, 1000)))
    first, second = (r.rows for r in db.read([Lookup("T", [0] * 300)] * 2))
    first += 1
    assert first.flags.aligned
    assert (first == 2).all() and (second == 1).all() and (table[[0] * 300] == 1).all()


def test_ids_of_any_integer_kind(db):
    table = make(db)
    kinds = [np.array([3, 1], dtype) for dtype in ("i1", "u1", "i2", "u4", "i4", "u8", ">i8")]
    kinds += [[3, 1], (3, 1), range(3, 0, -2), np.arange(4)[::-2], torch.tensor([3, 1])]
    for ids in kinds:
        assert table[ids].tolist() == [[7, 8], [3, 4]]
    assert table[[]].shape == (0, 2)
    assert table[2].tolist() == [5, 6]


@pytest.mark.parametrize(
    "ids",
    [
        [1.0],
        np.float32([1]),
        [0, 1.5],
        [True],
        np.array([True]),
        ["1"],
        "1",
        None,
        [None],
        slice(2),
    ],
    ids=repr,
)
@pytest.mark.only("dense", "keyed")
def test_other_ids_are_rejected(db, ids):
    with pytest.raises(InvalidRequest, match="ids must be integers"):
        make(db)[ids]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 4], "id 4 at position 1"),
        ([2, 0, -1], "id -1 at position 2"),
        ([2**32], "id 4294967296 at position 0"),
        (np.uint64([0, 2**64 - 1]), "id 18446744073709551615 at position 1"),
        ([2**63, 1], "id 9223372036854775808 at position 0"),
        ([0, 2**64], "64 bits"),
    ],
)
@pytest.mark.only("dense", "host")
def test_an_id_out_of_range_is_named(db, ids, message):
    table = make(db)
    ones = np.ones((len(ids), 2))
    for call in (
        lambda: table[ids],
        lambda: table.lookup(ids),
        lambda: table.pool(ids, lengths=[len(ids)]),
        lambda: table.update(ids, ones),
        lambda: table.put(ids, ones),
    ):
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert rows_of(table) == T


def test_skipped_ids_read_as_zeros(db):
    result = make(db).lookup([[1, 4], [-1, 2**63 + 1]], missing="skip")
    assert result.rows.tolist() == [[[3, 4], [0, 0]], [[0, 0], [0, 0]]]
    assert result.found.tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("dim", [1, 2, 7, 12, 64])
@pytest.mark.floats
def test_any_dtype_reads_as_any_other(db, stored, dim):
    rng = np.random.default_rng(dim)
    values = (rng.normal(size=(50, dim)) * 10.0 ** rng.integers(-9, 4, (50, dim))).astype("f4")
    table = make(db, values, dtype=stored)
    kept = values.astype(stored).astype("f4")
    ids = rng.integers(50, size=1100)
    assert same_bits(table[ids], kept[ids])
    for wanted in (np.float16, ml_dtypes.bfloat16):
        assert same_bits(table.lookup(ids, dtype=wanted).rows, kept[ids].astype(wanted))
        assert same_bits(table.to_numpy(dtype=wanted)[1], kept.astype(wanted))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_finite_16_bit_value_survives(db, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    values = values[np.isfinite(values.astype("f4"))].reshape(-1, 8)
    table = db.create_table("t", dim=8, num_rows=len(values), dtype=dtype)
    ids = np.arange(len(values))
    table.put(ids, values)
    assert same_bits(table[ids], values.astype("f4"))
    assert same_bits(table.lookup(ids, dtype=dtype).rows, values)


def test_to_numpy_rejects_a_row_beyond_the_dtype_asked_for(db):
    table = make(db, [[1, 2], [3, -1e6]])
    with pytest.raises(InvalidRequest, match="key '?.*1'? has a value, in column 1, .* float16"):
        table.to_numpy(dtype="float16")
    assert float(table.to_numpy(dtype="bfloat16")[1][1, 1]) == pytest.approx(-1e6, rel=0.01)


def test_one_read_over_many_tables_has_one_version(db):
    for i in range(3):
        make(db, np.float32(T) + i, f"t{i}", dtype=("float32", "float16", "bfloat16")[i])
    version = db.write([])
    ops = [
        op for i in range(300) for op in (Lookup(f"t{i % 3}", [i % 4]), Pool("t0", [[i % 4, 0]]))
    ]
    results = db.read(ops)
    assert {result.version for result in results} == {version}
    for i in range(300):
        assert results[2 * i].rows.tolist() == [[x + i % 3 for x in T[i % 4]]]
        assert results[2 * i + 1].rows.tolist() == [[T[i % 4][0] + 1, T[i % 4][1] + 2]]
    assert db.read([]) == []


def test_a_read_changes_nothing(db):
    table = make(db, optimizer=hotrows.Adagrad())
    before = table.info(), table.lookup([0]).version
    table.lookup([9], missing="skip")
    table.pool([[0, 9]], missing="skip")
    table[[0]][:] = 99
    assert (table.info(), table.lookup([0]).version) == before
    assert rows_of(table) == T


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.only(*(["dense"] if QUICK else ["dense", "keyed", "host"]))
def test_rows_are_readable_past_two_to_the_31_elements(db):
    last = 16_777_216
    table = db.create_table("big", dim=128, num_rows=last + 1, dtype="float16")
    table.put([last], np.full((1, 128), 3))
    assert (table[last] == 3).all()
    assert (table.pool([[last]]).rows == 3).all()
    table.update([last], np.ones((1, 128)), lr=1)
    assert (table.lookup([last], dtype="float16").rows == 2).all()
    assert not table[[0, last - 1]].any()


@pytest.mark.parametrize(("dtype", "value"), [("float16", -100_000), ("bfloat16", 3.4e38)])
def test_a_row_beyond_the_dtype_asked_for_is_rejected(db, case, dtype, value):
    if case[1] == "int8" and dtype == "bfloat16":
        value, dtype = 100_000, "float16"  # An int8 table holds nothing that bfloat16 cannot.
    table = make(db, [[1, 2], [3, 4], [5, value], [value, 8]])
    message = (
        f"key '?.*3'? at position 2 has a value, in column 0, that is out of range for {dtype}"
    )
    with pytest.raises(InvalidRequest, match=message) as caught:
        table.lookup([0, 1, 3, 2], dtype=dtype)
    error = caught.value
    assert (error.reason, error.table, error.position) == ("VALUE_OUT_OF_RANGE", "T", 2)
    assert table.lookup([1], dtype=dtype).rows.tolist() == [[3, 4]]


@pytest.mark.only("dense")
def test_other_rows_that_float16_cannot_hold_are_rejected(db):
    make(db, [[65_504, -65_504]], name="largest")
    assert db.table("largest").lookup([0], dtype="float16").rows.tolist() == [[65_504, -65_504]]
    wide = make(db, [[65_536, 0]], dtype="bfloat16")
    initial = db.create_table("initial", dim=2, init=hotrows.Uniform(1e5, 2e5))
    for table in (wide, initial):
        with pytest.raises(InvalidRequest, match="key 0 at position 0 .* range for float16"):
            table.lookup([0], dtype="float16")
