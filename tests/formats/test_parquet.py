"""These tests load Parquet files and folders as pyarrow, pandas and Spark write them."""

import json
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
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

from hotrows._files.detect import open_source
from hotrows._files.parquet import reader
from hotrows._files.source import ReadOptions

LISTS = ROWS.tolist()
X, Y = ROWS.T
IDS, WORDS = [7, 8, 9], ["a", "b", "c"]


@pytest.fixture
def save(tmp_path):
    def save(columns, name="t.parquet", index=None, **options):
        metadata = {"pandas": json.dumps({"index_columns": [index]})} if index else None
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns, metadata=metadata), path, **options)
        return path

    return save


@pytest.mark.parametrize("chunk", [1, 1 << 20])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"v": [[1, 2], [3], [4, 5, 6]]}, r"row 1 \(from 0\) has length 1, not 2"),
        ({"v": [[1, 2], None, [3, 4]]}, r"row 1 \(from 0\) is null"),
        ({"v": [None, [1, 2]]}, r"row 0 \(from 0\) is null"),
        ({"v": [[1, 2], [3, 4], [5, None]]}, "row 2 .*null at position 1"),
        ({"v": [[1.0], [1e300]]}, "row 1 .*out of range for float32"),
        ({"x": X, "y": [1.0, 2.0, None]}, "row 2 .*null in column 'y'"),
        ({"id": [1, None, 3], "v": LISTS}, "key of row 1 .*is null"),
        ({"id": ["a", "b", "c" * 1025], "v": LISTS}, "row 2 .*1,025 bytes"),
    ],
)
def test_values_never_shift_between_rows(save, columns, message, chunk):
    with chunks_of(chunk):
        assert_rejected(save(columns), message)


@seeded(30)
@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    dim=st.integers(1, 5),
    dtype=st.sampled_from(["float16", "float32", "float64"]),
    form=st.sampled_from(["list", "large", "fixed", "columns", "bands"]),
    group=st.integers(1, 12),
    chunk=st.integers(1, 500),
)
def test_any_split_into_parts_groups_and_chunks_reads_the_same(
    tmp_path_factory, sizes, dim, dtype, form, group, chunk
):
    folder = tmp_path_factory.mktemp("parts")
    rows = np.random.default_rng(1).normal(size=(sum(sizes), dim)).astype(dtype)
    keys = np.arange(len(rows), dtype=np.uint64) + np.uint64(2**63)
    columns = {f"e{i}": rows[:, i] for i in range(dim)}
    if form not in ("columns", "bands"):
        lists = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), dim)
        kind = {"list": pa.list_, "large": pa.large_list}.get(form)
        columns = {"v": lists.cast(kind(lists.type.value_type)) if kind else lists}
    table = pa.table(columns | {"id": keys})
    for index, size in enumerate(sizes):
        part = table.slice(sum(sizes[:index]), size)
        pq.write_table(part, folder / f"part-{9 + index}.parquet", row_group_size=group)
    widest = 0 if form == "bands" else 1 << 30
    with chunks_of(chunk), mock.patch.multiple(reader, _WIDEST_AT_ONCE=widest, _COLUMNS_AT_ONCE=2):
        assert pairs(folder, dim=dim) == (keys.tolist(), rows.astype(np.float32).tolist())


@pytest.mark.parametrize(
    ("columns", "options", "keys"),
    [
        ({"v": LISTS, "bias": X / 2}, {}, None),
        ({"v": LISTS, "item": pa.array(IDS, pa.uint8())}, {}, IDS),
        ({"title": WORDS, "movieId": IDS, "v": LISTS}, {}, IDS),
        ({"sku": pa.array(WORDS).dictionary_encode(), "x": X, "y": Y}, {}, WORDS),
        ({"id": [b"a", b"b", b"c"], "v": LISTS}, {}, WORDS),
        ({"id": [Decimal(2**53 + i) for i in IDS], "v": LISTS}, {}, [2**53 + i for i in IDS]),
        ({"id": IDS, "v": LISTS}, {"key_type": "string"}, ["7", "8", "9"]),
        ({"id": IDS, "a": [1, 3, 5], "b": [2, 4, 6]}, {}, IDS),
        ({"n": IDS, "x": X, "y": Y}, {"key_column": 0}, IDS),
        ({"n": [1, 3, 5], "y": Y}, {"key_column": False}, None),
        ({"y.0": Y, "z": X / 2, "x": X}, {"vector_column": ("x", 0)}, None),
        ({"u": [[1.0]] * 3, "v": LISTS}, {"vector_column": "v", "keys": WORDS}, WORDS),
    ],
)
def test_columns_are_inferred(save, columns, options, keys):
    assert pairs(save(columns), **options) == (keys, LISTS)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"n": IDS, "x": X, "y": Y}, {}, "'n' .*may be keys or values.*key_column='n'"),
        ({"user_id": IDS, "item_id": IDS, "v": LISTS}, {}, "may be the key"),
        ({"id": IDS, "count": IDS, "x": X, "y": Y}, {}, "'count' .*vector_column="),
        ({"id": IDS, "e0": X, "e1": Y, "norm": X}, {}, "'norm' .*vector_column="),
        ({"n": IDS, "e0": X, "e1": Y}, {"key_column": False}, "'n' .*vector_column="),
        ({"e1": X, "e10": X, "e2": Y}, {}, "'e10' follows 'e1'"),
        ({"u": LISTS, "v": LISTS}, {}, "several columns"),
        ({"id": X, "v": LISTS}, {}, "'id' holds float"),
        ({"id": WORDS}, {}, "no column holds numbers"),
        ({"v": LISTS}, {"key_column": "k"}, "key_column='k' names no column; it has 'v'"),
        ({"id": IDS, "v": LISTS}, {"key_column": "id", "vector_column": "id"}, "twice"),
        ({"id": WORDS, "v": LISTS}, {"vector_column": "id"}, "one column of lists"),
        ({"v": pa.array([], pa.list_(pa.float32()))}, {}, "pass dim="),
    ],
)
def test_ambiguous_columns_are_rejected(save, columns, options, message):
    assert_rejected(save(columns), message, **options)


def span(name, start, stop, step=1):
    return {"kind": "range", "name": name, "start": start, "stop": stop, "step": step}


@pytest.mark.parametrize(
    ("columns", "index", "keys"),
    [
        ({"item": IDS}, "item", IDS),
        ({"__index_level_0__": IDS}, "__index_level_0__", IDS),
        ({"word": WORDS, "__index_level_0__": IDS}, "__index_level_0__", WORDS),
        ({}, span(None, 0, 3), None),
        ({"index": [0, 1, 2], "id": IDS}, span(None, 0, 3), IDS),
        ({}, span(None, 10, 40, 10), [10, 20, 30]),
        ({}, span("item", 0, 3), [0, 1, 2]),
        ({"id": IDS}, span(None, 5, 8), IDS),
    ],
)
def test_pandas_index_is_a_key_and_never_a_value(save, columns, index, keys):
    with chunks_of(1):
        assert pairs(save({"0": X, "1": Y} | columns, index=index)) == (keys, LISTS)


def test_a_folder_written_by_spark_loads(tmp_path, save):
    for name, row in ("day=2/part-10.snappy.parquet", 1), ("day=10/part-0", 2), ("day=2/part-9", 0):
        save({"id": [IDS[row]], "features": [LISTS[row]]}, name)
    for name in "_SUCCESS", "day=2/.part-9.crc", "README.md":
        (tmp_path / name).touch()
    assert pairs(tmp_path) == (IDS, LISTS)
    assert open_source(tmp_path, ReadOptions()).describe_row(2) == "row 0 (from 0) of day=10/part-0"

    save({"id": [1], "features": [[1.0]]}, "day=11/part-0")
    assert_rejected(tmp_path, "day=11/part-0: row 0 .*length 1, not 2")
    save({"id": ["a"], "features": [LISTS[0]]}, "day=11/part-0")
    assert_rejected(
        tmp_path, "day=11/part-0: the parts disagree: column 'id' is string here, but int64"
    )
    (tmp_path / "day=11/part-0").write_bytes(b"damaged")
    assert_rejected(tmp_path, "day=11/part-0: it is damaged")


@pytest.mark.parametrize(
    ("name", "message"),
    [("id=7", "partitioned by 'id'"), ("_delta_log", "Delta"), ("_temporary", "not finished")],
)
def test_folders_that_would_be_misread_are_rejected(tmp_path, save, name, message):
    save({"title": WORDS, "v": LISTS}, f"{name}/part-0.parquet")
    assert_rejected(tmp_path, message)


def save_parts(save, names, keyed=False):
    for row, name in enumerate(names):
        save({"v": [LISTS[row]]} | ({"id": [IDS[row]]} if keyed else {}), f"{name}.parquet")


@pytest.mark.parametrize(
    "names",
    [
        ["vectors_v2"],
        ["part.0", "part.1", "part.2"],
        [f"part-0000{n}-7c1e4b-c000.snappy" for n in range(3)],
        [f"train-0000{n}-of-00003-{tag}" for n, tag in enumerate(["fe1", "9b", "c"])],
        ["data/1-of-2", "data/2-of-2"],
    ],
)
def test_parts_that_are_numbered_make_a_dense_table(tmp_path, save, names):
    save_parts(save, names)
    assert pairs(tmp_path) == (None, LISTS[: len(names)])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["code=2/part-0", "code=7/part-0", "code=50/part-0"], "split among folders"),
        (["3f2a-0", "a81c-0", "e5d9-0"], "do not give an order"),
        (["part-0-3fa", "part-0-b1c", "part-1-3fa"], "do not give an order"),
        (["test-0-of-1", "train-0-of-2", "train-1-of-2"], "do not give an order"),
        (["part-0", "part-1", "part-3"], "no part numbered 2 comes before 'part-3"),
        (["part-1", "part-2", "part-3"], "no part numbered 0"),
        (["part-00002"], "no part comes before"),
    ],
)
def test_parts_in_an_unknown_order_need_keys_or_an_option(tmp_path, save, names, cause):
    save_parts(save, names)
    assert_rejected(tmp_path, f"{cause}.*key_column=False")
    assert pairs(tmp_path, key_column=False) == (None, LISTS[: len(names)])
    save_parts(save, names, keyed=True)
    assert pairs(tmp_path) == (IDS[: len(names)], LISTS[: len(names)])


def test_an_index_that_runs_through_the_parts_shows_their_order(tmp_path, save):
    save({"v": LISTS}, "a.parquet", span(None, 0, 3))
    save({"v": LISTS}, "b.parquet", span(None, 3, 6))
    assert pairs(tmp_path) == (None, LISTS * 2)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("numbers", "lacks"), [((0, 2), 1), ((0, 1), 2), ((1, 3), 2)])
def test_a_part_missing_from_a_counted_set_is_rejected(tmp_path, save, keyed, numbers, lacks):
    save_parts(save, [f"part-0000{n}-of-00003" for n in numbers], keyed)
    for key_column in None, False:
        assert_rejected(
            tmp_path, f"2 of the 3 parts .* lacks number {lacks};", key_column=key_column
        )


@pytest.mark.parametrize(
    ("index", "columns", "keys"),
    [
        (span("item_id", 1, 7), {}, None),
        (span("item", 0, 6), {"cluster_id": IDS}, None),
        (span(None, 1, 7), {"title": WORDS}, None),
        (span(None, 0, 6), {}, None),
        ("lang", {}, None),
        (span(None, 0, 6), {"title": WORDS}, WORDS),
        (span(None, 1, 7), {"id": IDS}, IDS),
    ],
)
def test_partitions_lose_an_index_that_is_only_in_the_footer(tmp_path, save, index, columns, keys):
    for lang in "de", "en":
        save(columns | {"v": LISTS}, f"lang={lang}/part-0.parquet", index)
    if keys:
        assert pairs(tmp_path) == (keys * 2, LISTS * 2)
    else:
        assert_rejected(tmp_path, "pandas' index.* was lost.*key_column=")
    assert pairs(tmp_path, key_column=False) == (None, LISTS * 2)


@pytest.mark.parametrize(
    "packed",
    [
        list(map(json.dumps, LISTS)),
        [row.tobytes() for row in ROWS],
        ["0.5 1.5 2.5"] * 3,
        [{"values": row} for row in LISTS],
    ],
)
def test_a_score_is_not_taken_for_vectors_that_are_not_lists(save, packed):
    path = save({"id": IDS, "e": packed, "score": X, "weight": Y})
    assert_rejected(path, "'e' .*seems to hold vectors")
    assert pairs(path, vector_column=["score", "weight"]) == (IDS, LISTS)
    assert_rejected(save({"e": packed, "score": X}), "'e' .*seems to hold vectors")


def test_words_beside_numbers_are_left_out_unless_one_number_remains(save):
    assert pairs(save({"id": IDS, "title": WORDS, "x": X, "y": Y})) == (IDS, LISTS)
    assert_rejected(save({"id": IDS, "title": WORDS, "score": X}), "pass vector_column='score'")


def test_float_keys_are_converted_if_asked_and_exact(save):
    path = save({"product": [7.0, 8.0, 9.0], "v": LISTS})
    assert_rejected(path, "pass key_type='int64'", key_column="product")
    assert pairs(path, key_column="product", key_type="int64") == (IDS, LISTS)
    for bad in 0.5, np.nan, 2**24:
        path = save({"id": np.array([7, bad, 9], "f4"), "v": LISTS})
        assert_rejected(path, "row 1 .*not an integer that float32", key_type="int64")


def test_metadata_that_another_tool_left_stale_is_dropped(tmp_path):
    path = write(tmp_path / "t.parquet", table_metadata(dtype="float16"), IDS, ROWS.astype("f2"))
    pq.write_table(pq.read_table(path).set_column(1, "row", [[[0.1]] * 3]), path)
    found = read(path).found
    assert (found.about, found.dtype, found.dim) == (None, "float32", 1)
