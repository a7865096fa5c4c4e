"""These tests load arrays in memory, .npy and .npz files, and keys that are given separately."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from binary_support import (
    ROWS,
    assert_rejected,
    chunks_of,
    pairs,
    read,
    seeded,
    table_metadata,
    write,
)
from hypothesis import given
from hypothesis import strategies as st


@pytest.fixture
def npy(tmp_path):
    def save(array, name="t.npy"):
        np.save(tmp_path / name, array)
        return tmp_path / name

    return save


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "t.npz", **arrays)
        return tmp_path / "t.npz"

    return save


@pytest.mark.parametrize("layout", [{"order": "F"}, {"dtype": ">f4"}], ids=str)
def test_order_and_endianness_do_not_move_values(tmp_path, npy, layout):
    rows = read(npy(np.array([[1, 2, 3], [4, 5, 6]], **{"dtype": "f4"} | layout))).rows
    assert rows[0].tolist() == [1, 2, 3]
    path = write(tmp_path / "t.safetensors", table_metadata(3, 2), None, np.asfortranarray(rows))
    assert safetensors.numpy.load_file(path)["rows"].tolist() == [[1, 2, 3], [4, 5, 6]]


@seeded(35)
@given(
    shape=st.tuples(st.integers(0, 30), st.integers(1, 5)),
    dtype=st.sampled_from(["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", ">i4"]),
    order=st.sampled_from("CF"),
    key_dtype=st.sampled_from(["i1", ">u2", "u4", ">i8", ">u8", "U3", ">U3", "S3"]),
    form=st.sampled_from(["memory", "memmap", "npy", "savez", "savez_compressed"]),
    chunk=st.integers(1, 900),
)
def test_any_layout_reads_the_same_in_chunks_of_any_size(
    tmp_path, shape, dtype, order, key_dtype, form, chunk
):
    rows = (np.random.default_rng(0).normal(size=shape) * 99).astype(dtype, order=order)
    keys = np.arange(shape[0])[::-1].astype(key_dtype)
    with open(path := tmp_path / "no extension", "wb") as file:
        if form.startswith("savez"):
            getattr(np, form)(file, vectors=rows, ids=keys)
        else:
            np.save(file, rows)
    source = rows if form == "memory" else np.load(path, "r") if form == "memmap" else path
    with chunks_of(chunk):
        table = read(source, keys=None if form.startswith("savez") else keys)
    assert table.found.dtype == table.rows.dtype == ("float16" if "f2" in dtype else "float32")
    assert table.rows.tolist() == rows.astype(np.float32).tolist()
    key_type = {">u8": "uint64"}.get(key_dtype, "string" if "3" in key_dtype else "int64")
    assert table.found.key_type == key_type
    assert table.keys == keys.astype(str if key_type == "string" else int).tolist()


@pytest.mark.parametrize(
    ("keys", "options", "key_type", "expected"),
    [
        ([7, 2**63 + 1, 2**63 + 2], {}, "uint64", [7, 2**63 + 1, 2**63 + 2]),
        (np.array([1, 2, 3], object), {}, "int64", [1, 2, 3]),
        (range(3), {"key_type": "uint64"}, "uint64", [0, 1, 2]),
        (dict.fromkeys("abc").keys(), {}, "string", ["a", "b", "c"]),
        (pa.array([4, 5, 6]), {}, "int64", [4, 5, 6]),
        (["a\0", "", "é" * 512], {}, "string", ["a\0", "", "é" * 512]),
        (np.array(["a", "b", "c"], "T"), {}, "string", ["a", "b", "c"]),
        ([-1, 2**63, 0], {"key_type": "string"}, "string", ["-1", str(2**63), "0"]),
        (["-1", "2", str(2**53 + 1)], {"key_type": "int64"}, "int64", [-1, 2, 2**53 + 1]),
    ],
)
def test_keys_are_exact(keys, options, key_type, expected):
    table = read(ROWS.tolist(), keys=keys, **options)
    assert (table.found.key_type, table.keys) == (key_type, expected)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ([1, 2], {}, r"3 rows.* has \[2\]"),
        (np.ones(3), {}, "holds float64"),
        ([1, None, 3], {}, "position 1 is None"),
        (["a", None, "c"], {}, "row 1 .*None"),
        (["a", "b", "é" * 513], {}, "row 2 .*1,026 bytes"),
        (["a", "\ud800", "c"], {}, "row 1 .*not valid Unicode"),
        (np.array([b"a", b"caf\xc3", b"c"]), {}, "row 1 .*invalid UTF-8"),
        (np.array([97, 2**30, 98], "u4").view("U1"), {}, "row 1 .*not valid Unicode"),
        ([1, -2, 3], {"key_type": "uint64"}, "row 1 .*-2, does not fit"),
        ([1, 2, 2**63], {"key_type": "int64"}, "row 2 .*does not fit"),
        (["1", "1.5", "2"], {"key_type": "int64"}, "row 1 .*not an integer"),
        ({1, 2, 3}, {}, "not set"),
    ],
)
def test_errors_name_the_bad_key(keys, options, message):
    with chunks_of(1):
        assert_rejected(ROWS, message, keys=keys, **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 2], [3]], "do not form an array"),
        (np.ones(3), r"\[rows, dim\], but it has \[3\]"),
        (np.ones((2, 0)), "0 values"),
        (np.ones((1, 16385)), "16,385 values"),
        (np.ones((2, 2), complex), "real numbers"),
        ([[1, None]], "real numbers"),
        (np.array([[np.inf], [0], [1e39]]), r"row 2 .*1e\+39.* out of range for float32"),
        (np.ma.masked_equal(ROWS, 3), "masked"),
        (pa.table({"id": [1], "x": [2.0]}), "data frame"),
        (None, "not NoneType"),
    ],
)
def test_input_that_is_not_a_numeric_matrix_is_rejected(rows, message):
    with chunks_of(1):
        assert_rejected(rows, message)


def test_bfloat16_arrow_lists_and_empty_arrays_load():
    table = read(ROWS.astype(ml_dtypes.bfloat16))
    assert table.found.dtype == table.rows.dtype.name == "bfloat16"
    assert pairs(pa.array(ROWS.tolist())) == (None, ROWS.tolist())
    assert read([], keys=[], dim=4, live_key_type="string").found.key_type == "string"


def test_keys_can_be_a_file(npy, npz):
    keys = npy(np.array(["a", "b", "c"]), "keys.npy")
    assert pairs(npy(ROWS), keys=keys) == (["a", "b", "c"], ROWS.tolist())
    keyed = npz(rows=ROWS, keys=[1, 2, 3])
    assert_rejected(keyed, "keys of its own", keys=keys)
    assert read(keyed, keys=keys, key_column=False).keys == ["a", "b", "c"]


def test_pickles_are_never_loaded(npy, npz):
    words = np.array(["a", "b", "c"], object)
    assert_rejected(npy(ROWS.astype(object)), "pickled objects")
    assert_rejected(npz(rows=ROWS, words=words), "'words' is pickled objects.*astype")
    assert pairs(npz(rows=ROWS, words=words), key_column=False) == (None, ROWS.tolist())


def test_a_second_array_in_a_npy_is_not_ignored(npy):
    with open(path := npy(ROWS), "ab") as file:
        np.save(file, ROWS)
    assert_rejected(path, "more than its header describes")


def test_fields_of_a_structured_array_are_columns(npy):
    records = np.rec.fromarrays([[7, 8, 9], ROWS[:, 0], ROWS[:, 1].astype("f8")], names="id,x,y")
    assert pairs(npy(records)) == pairs(records) == ([7, 8, 9], ROWS.tolist())
    assert pairs(records, key_column=False, vector_column=[2]) == (None, [[2], [4], [6]])
    assert_rejected(np.rec.fromarrays([[7.0, 8.0], [0.5, 1.5]], names="n,x"), "key_column='n'")
    assert pairs(np.rec.fromarrays([["é", "b"], [0.5, 1]], names="n,x"))[0] == ["é", "b"]


class Series(list):
    """This class imitates the parts of a pandas Series that the loader inspects."""

    iloc = None

    def __init__(self, rows, labels, name=None):
        super().__init__(rows)
        self.index = np.array(labels).view(type("Index", (np.ndarray,), {"name": name}))


def test_the_index_of_a_series_is_not_dropped():
    assert pairs(Series(ROWS, [0, 1, 2])) == (None, ROWS.tolist())
    for series in Series(ROWS, [7, 8, 9]), Series(ROWS, list("abc")), Series(ROWS, [0, 1, 2], "n"):
        assert_rejected(series, "keys=series.index")
        assert pairs(series, keys=series.index) == (series.index.tolist(), ROWS.tolist())


IDS = np.array([7, 8, 9])


@pytest.mark.parametrize(
    ("arrays", "options", "keys"),
    [
        ({"w": ROWS, "bias": np.ones(3), "step": 5}, {}, None),
        ({"w": ROWS, "args.gpu_ids": IDS[:2], "mask_token": ROWS[0]}, {}, None),
        ({"w": ROWS, "ids": IDS * 1.0}, {"key_type": "int64"}, [7, 8, 9]),
        ({"w": ROWS, "IDs": IDS, "counts": IDS + 1}, {}, [7, 8, 9]),
        ({"w": ROWS, "item_ids": IDS[:, None]}, {}, [7, 8, 9]),
        ({"w": ROWS, "counts": IDS}, {"key_column": "counts"}, [7, 8, 9]),
        ({"w": ROWS, "counts": IDS}, {"key_column": False}, None),
        ({"w": ROWS, "v": ROWS[:2], "ids": IDS[:2]}, {"tensor": "w"}, None),
        ({"a.w": ROWS, "a.ids": IDS, "b.w": -ROWS, "b.ids": -IDS}, {"tensor": "a.w"}, [7, 8, 9]),
    ],
)
def test_rows_and_keys_are_found_among_tensors(npz, arrays, options, keys):
    assert pairs(npz(**arrays), **options) == (keys, ROWS.tolist())


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"a": ROWS, "b": ROWS.T}, {}, r"tensor=: 'a' \(float32 \[3, 2\]\), 'b' \(float32 \[2, 3"),
        ({"a": ROWS}, {"tensor": "b"}, "tensor='b' names no tensor; it has 'a'"),
        ({"a": IDS}, {}, "no tensor has"),
        ({"a": ROWS.astype("i1"), "scale": ROWS[:, :1]}, {}, "quantized"),
        ({"w": ROWS, "counts": IDS}, {}, "'counts' .* may or may not be the keys"),
        ({"w": ROWS, "ids": IDS, "keys": IDS}, {}, "may or may not be the keys"),
        ({"w": ROWS, "v": ROWS, "v_ids": IDS}, {"tensor": "w"}, "may or may not be the keys"),
        ({"w": ROWS, "ids": IDS[:2]}, {}, "2 keys, but 'w' has 3 rows"),
        ({"w": ROWS, "user_ids": IDS[:2]}, {}, "2 keys, but 'w' has 3 rows"),
        ({"w": ROWS, "ids": IDS * 1.0}, {}, "'ids' holds float64"),
    ],
)
def test_ambiguous_tensors_are_rejected(npz, arrays, options, message):
    assert_rejected(npz(**arrays), message, **options)
