"""These tests load safetensors files, written both by other tools and by hotrows."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from binary_support import ROWS, assert_rejected, chunks_of, pairs, read, table_metadata, write
from safetensors.numpy import save_file


def raw(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, first, last):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.safetensors"


def test_bfloat16_keeps_its_range(path):
    bits = np.array([0x3FC0, 0xC020, 0x4800], "<u2").tobytes()
    table = read(raw(path, {"w": entry("BF16", [1, 3], 0, 6)}, bits))
    assert table.found.dtype == "bfloat16" and table.rows.dtype == ml_dtypes.bfloat16
    assert table.rows.tolist() == [[1.5, -2.5, 131072]]


def test_files_from_the_safetensors_library_load(path):
    tensors = {"w": ROWS.astype("f8"), "keys": np.array([7, 8, 9], "u2"), "on": np.ones(5, bool)}
    save_file(tensors, path, {"format": "pt"})
    assert pairs(path) == ([7, 8, 9], ROWS.tolist())
    assert read(path).found.details == {
        "values": "float64, rounded to float32",
        "rows": "tensor 'w'",
        "keys": "tensor 'keys'",
        "left out": "'on'",
    }


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"w": entry("F32", [3, 1], 0, 8)}, "given 8 bytes"),
        ({"w": entry("F32", [-2, -1], 0, 8)}, "described as"),
        ({"w": entry("F32", [1, 1], 4, 8)}, "starts at 4, not 0"),
        ({"w": entry("F32", [2, 1], 0, 8), "v": entry("F32", [1], 4, 8)}, "starts at 4, not 8"),
        ({"w": entry("F32", [2**40, 1], 0, 2**42)}, "cut short"),
        ({"w": entry("F8_E4M3", [2, 4], 0, 8)}, "F8_E4M3.*convert it"),
        ({"w": None}, "described as None"),
        (b'{"w": 1, "w": 2}', "twice"),
        ({"__metadata__": {"hotrows": "{"}, "w": entry("F32", [2, 1], 0, 8)}, "hotrows metadata"),
    ],
)
def test_bad_headers_are_rejected(path, header, message):
    assert_rejected(raw(path, header, bytes(8)), message)


def test_a_shards_snapshot_is_rejected_and_named_once(path):
    described = replace(table_metadata(num_rows=3), shard="1/3")
    save_file({"rows": ROWS}, path, {"hotrows": described.to_json()})
    assert_rejected(path, "only the part of its table that shard '1/3' has")


def test_an_int8_snapshot_reads_as_float32(path):
    packed = np.zeros((2, 16), np.uint8)
    packed.view("f4")[:, :2] = [[0.1, -3], [2, 0.5]]
    packed[:, 8:11] = [[0, 7, 255], [1, 2, 3]]
    described = table_metadata(3, dtype="int8")
    save_file({"keys": np.array([5, 6]), "rows": packed}, path, {"hotrows": described.to_json()})
    table = read(path)
    assert (table.found.dtype, table.found.about, table.keys) == ("float32", described, [5, 6])
    first = np.float32([0, 7, 255]) * np.float32(0.1) + np.float32(-3)
    assert table.rows.tolist() == [first.tolist(), [2.5, 4.5, 6.5]]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"key_ends": np.array([2, 1, 3])}, "'key_ends' is damaged at row 1"),
        ({"key_ends": np.array([1, 9, 3])}, "'key_ends' is damaged at row 1"),
        ({"key_ends": np.array([0, 1, 2])}, "'key_ends' is damaged at row 2"),
        ({"key_ends": np.array([1, 3])}, r"'key_ends' should be int64 \[3\]"),
        ({"key_bytes": np.array([97, 98, 0xC3], "u1")}, "row 2 .*invalid UTF-8"),
        ({"rows": ROWS.astype("f2")}, "'rows' should be float32"),
        ({"state": ROWS[:2]}, "'state' should be"),
    ],
)
def test_a_file_that_contradicts_itself_is_rejected(path, changed, message):
    keys = {"key_ends": np.array([1, 2, 3]), "key_bytes": np.array([97, 98, 99], "u1")}
    save_file(
        keys | {"rows": ROWS} | changed,
        path,
        {"hotrows": table_metadata(2, None, "string").to_json()},
    )
    with chunks_of(1):
        assert_rejected(path, message)


def test_metadata_follows_overridden_keys(path):
    write(path, table_metadata(), [7, 8, 9], ROWS)
    assert read(path, key_column=False).found.about == table_metadata(num_rows=3)
    table = read(path, key_type="string")
    assert (table.found.about, table.keys) == (table_metadata(key_type="string"), ["7", "8", "9"])
