"""These tests check that a table exported as text loads back unchanged."""

import csv
import io

import ml_dtypes
import numpy as np
import pytest
from text_support import exported, load

from hotrows import InvalidRequest
from hotrows._files.text import SINKS

ONES = np.ones((2, 2), "f4")


@pytest.mark.parametrize("format", SINKS)
@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
def test_values_come_back_bit_for_bit(tmp_path, format, dtype):
    size = np.dtype(dtype).itemsize
    values = np.frombuffer(np.random.default_rng(0).bytes(2000 * size), dtype).copy()
    values[:3] = -0.0, ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).smallest_subnormal
    if size == 4:
        values.view("u4")[3:5] = 0x15AE43FD, 0x95AE43FD  # Their shortest digits round twice.
    values[~np.isfinite(values.astype("f4"))] = 1
    rows = values.reshape(-1, 10)
    loaded = load(tmp_path, exported(format, None, rows))
    assert loaded.rows.tobytes() == rows.astype("f4").tobytes()
    assert loaded.keys == (None if format in ("csv", "tsv") else list(range(len(rows))))


@pytest.mark.parametrize("format", SINKS)
@pytest.mark.parametrize("key_type", ["int64", "uint64", "string"])
def test_an_empty_table_keeps_its_dim(tmp_path, format, key_type):
    found = load(tmp_path, exported(format, [], np.ones((0, 3), "f4"), key_type)).found
    assert (found.num_rows, found.dim) == (0, 3)
    assert found.key_type == (key_type if format in ("csv", "tsv") else "int64")


@pytest.mark.parametrize("format", ["csv", "tsv"])
@pytest.mark.parametrize("dim", [1, 2])
def test_csv_carries_the_kind_of_table(tmp_path, format, dim):
    rows = np.array([[7, 0.5], [9, 1.5]], "f4")[:, :dim]
    for key_type, keys in (("string", ["1", "2"]), ("uint64", [0, 1]), (None, None)):
        loaded = load(tmp_path, exported(format, keys, rows, key_type))
        assert loaded.content == (key_type, keys, rows.tolist())


@pytest.mark.parametrize(("format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_a_spreadsheet_leaves_keys_alone(tmp_path, format, delimiter):
    def cells(keys, key_type):
        data = exported(format, keys, np.ones((len(keys), 1), "f4"), key_type)
        assert load(tmp_path, data).keys == keys
        rows = csv.reader(io.StringIO(data.decode(), newline=""), delimiter=delimiter)
        return [row[0] for row in rows][1:]

    risky = ["=1+1", "+1", "-a", "@a", "\t=1", "\r=1", " =1", "007", "1e5", "1/2", "2024-01-02"]
    risky += ["MARCH1", "Sep 2", "true", "9007199254740993", "$5", "'a", ""]
    assert cells(risky, "string") == [f"'{key}" for key in risky]
    plain = ["sea", "item_7", "été", "a;=1", 'say "a"', "marble"]
    assert cells(plain, "string") == plain
    assert cells([-5, 7, -(2**63)], "int64") == ["-5", "7", "'-9223372036854775808"]


@pytest.mark.parametrize("format", ["word2vec", "word2vec-binary"])
@pytest.mark.parametrize("key", ["ice cap", "a\nb", "a\tb", "", "2.0"])
def test_word2vec_rejects_a_key_that_would_not_load_back(format, key):
    with pytest.raises(InvalidRequest) as caught:
        exported(format, ["1", key], ONES, "string")
    assert f"the key {key!r}" in str(caught.value)


def test_the_largest_dim_loads_back(tmp_path):
    rows = np.random.default_rng(0).normal(size=(1, 16_384)).astype("f4")
    for format in ("csv", "word2vec"):
        assert (load(tmp_path, exported(format, [5], rows, "int64")).rows == rows).all()
