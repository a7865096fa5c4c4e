"""These tests load files into tables and export them again. tests/formats covers the parsers."""

import gzip
import json
import logging

import ml_dtypes
import numpy as np
import pytest

import hotrows
from hotrows import Conflict, InvalidRequest
from support import T, contents, data_file, make, rows_of, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:table .* but what replaces it")


def test_an_array_without_keys_makes_a_dense_table(db):
    before = db._status().version
    table = db.load("t", np.array(T, np.float64), optimizer=hotrows.SGD(0.5))
    info = table.info()
    assert (info.num_rows, info.dim, info.dtype, info.steps) == (4, 2, "float32", 0)
    assert table.lookup(0).version == before + 1
    table.update([0], [[1, 1]])
    assert rows_of(table) == [[0.5, 1.5], *T[1:]]


@pytest.mark.parametrize(
    ("keys", "key_type"),
    [
        ([5, -1, 0, 9], "int64"),
        ([7, 2**63 + 1, 2**63 + 2, 0], "uint64"),
        (["a", "", "é\n", "b c"], "string"),
    ],
)
def test_keys_make_a_keyed_table(db, keys, key_type):
    table = db.load("t", T, keys=keys)
    assert table.info().key_type == key_type
    assert contents(table) == dict(zip(keys, T, strict=True))


def test_num_rows_makes_keys_ids(db):
    table = db.load("t", T[:2], keys=[2, 0], num_rows=3, init=hotrows.Uniform(9, 9))
    assert rows_of(table) == [[3, 4], [9, 9], [1, 2]]
    with pytest.raises(InvalidRequest, match=r"row 1 \(from 0\): id 3 is out of range"):
        db.load("u", T[:2], keys=[2, 3], num_rows=3)
    with pytest.raises(InvalidRequest, match="4 rows, more than num_rows=3"):
        db.load("u", T, num_rows=3)
    with pytest.raises(InvalidRequest, match="duplicate key 2"):
        db.load("u", T[:2], keys=[2, 2], num_rows=3)
    assert db.tables() == ["t"]


def test_replacing_must_be_asked_for_and_keeps_settings(db):
    settings = {"init": hotrows.Normal(0.5, seed=3), "optimizer": hotrows.Adagrad(0.25)}
    old = db.create_table("t", dim=3, dtype="float16", placement="host", **settings)
    old.update([1], [[1, 1, 1]])
    with pytest.raises(Conflict, match="replace=True"):
        db.load("t", T, keys=range(4))
    assert old.info().size == 1
    db.load("t", T, keys=range(4), replace=True)
    info = old.info()
    assert (info.init, info.optimizer) == tuple(settings.values())
    assert (info.dim, info.dtype, info.placement) == (2, "float16", "host")
    assert (info.steps, info.state_bytes, rows_of(old)) == (0, 0, T)
    info = db.load("t", T, replace=True, dtype="float32", optimizer=hotrows.SGD(1)).info()
    assert (info.init, info.optimizer, info.dtype) == (settings["init"], hotrows.SGD(1), "float32")


def test_a_load_that_fails_late_changes_nothing_and_names_the_row(db):
    table = make(db)
    version = db._status().version
    rows = np.ones((30_000, 64), np.float32)
    rows[29_000, 5] = np.nan
    for name in ("T", "new"):
        with pytest.raises(
            InvalidRequest, match=r"row 29000 \(from 0\): non-finite value, column 5"
        ):
            db.load(name, rows, replace=True)
    assert (db.tables(), rows_of(table), db._status().version) == (["T"], T, version)


def test_a_value_beyond_the_tables_dtype(db, tmp_path):
    import safetensors.numpy

    bits = np.array([[0x3FC0, 0xC020, 0x4800]], np.uint16).view(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"w": bits}, tmp_path / "w.safetensors")
    assert rows_of(db.load("t", tmp_path / "w.safetensors")) == [[1.5, -2.5, 131072]]
    with pytest.raises(
        InvalidRequest, match="w.safetensors: row 0.*131072.*out of range for float16"
    ):
        db.load("u", tmp_path / "w.safetensors", dtype="float16")
    assert db.tables() == ["t"]


@pytest.mark.parametrize("key", [str, lambda i: f"k{i}"], ids=["integers", "strings"])
def test_duplicates_are_reported_by_line(db, tmp_path, key):
    keys = [key(i) for i in [*range(3000), 7, 3001, 7]]
    lines = (f"{each}{f' {row}.5' * 200}\n" for row, each in enumerate(keys))
    (path := tmp_path / "glove.txt").write_text("".join(lines))
    with pytest.raises(
        InvalidRequest, match="glove.txt: duplicate key '?k?7'?, in line 8 and line 3001"
    ):
        db.load("t", path, key_column=0)
    assert db.tables() == []
    with pytest.warns(UserWarning, match="line 3001; 2 rows gave way"):
        table = db.load("t", path, key_column=0, duplicates="last")
    assert table.info().size == 3001
    assert table["k7" if keys[0] == "k0" else 7][0] == 3002.5


def test_a_load_reports_what_it_found(db, tmp_path, caplog, capsys):
    (path := tmp_path / "V.CSV.GZ").write_bytes(gzip.compress(b"word;a;b\r\nsea;1,5;2\r\n"))
    with caplog.at_level(logging.INFO, "hotrows"):
        assert contents(db.load("t", path, progress=True)) == {"sea": [1.5, 2]}
    shown = capsys.readouterr().err
    for text in (caplog.text, shown):
        assert "csv, 1 rows of dim 2, float32, string keys" in text
    assert "100% 1 rows" in shown


def test_bad_arguments_of_a_load_are_rejected(db):
    with pytest.raises(TypeError, match="'key_colum'"):
        db.load("t", T, key_colum="id")
    for options, message in [
        ({"duplicates": "first"}, "duplicates must be"),
        ({"dtype": "float8"}, "dtype must be"),
        ({"dim": 3}, "dim"),
        ({"optimizer": "adam"}, "optimizer must be"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            db.load("t", T, **options)
    with pytest.raises(InvalidRequest, match="bad table name"):
        db.load("../t", T)
    with pytest.raises(hotrows.Timeout):
        db.load("t", T, timeout=0)
    assert db.tables() == []


def test_a_put_that_is_too_large_points_to_load(holdable):
    rows = np.random.default_rng(0).random((4000, 256), np.float32)
    keys = [f"{i:01000}" for i in range(4000)]
    with hotrows.connect(holdable.address, timeout=60) as db:
        table = db.create_table("t", dim=256, num_rows=4000)
        # The server rejects the first size, and the SDK rejects the second.
        for count in (1500, 4000):
            with pytest.raises(InvalidRequest, match=r"load\(\)"):
                table.put(np.arange(count), rows[:count])
        assert same_bits(db.load("t", rows, replace=True).to_numpy()[1], rows)
        assert same_bits(db.load("s", rows[:, :1], keys=keys).to_numpy()[1], rows[:, :1])


def test_real_vectors_load_as_gensim_reads_them(remote):
    folder = data_file("vectors")
    for name, expected in json.loads((folder / "expected.json").read_text())["files"].items():
        encoding = None if expected["encoding"] == "utf-8" else expected["encoding"]
        table = remote.load("t", folder / name, replace=True, encoding=encoding)
        rows = table.to_numpy()[1]
        assert rows.shape == (expected["rows"], expected["dim"])
        assert rows.sum(dtype=np.float64) == pytest.approx(expected["sum_float64"], abs=1e-6)
        for end in ("first", "last"):
            assert table[expected[f"{end}_key"]][:4].tolist() == expected[f"{end}_values"]


KEYS = {
    "dense": None,
    "int64": [-(2**63), -1, 0, 2**53 + 1, 7],
    "uint64": [0, 1, 2**63, 2**64 - 1, 2**53 + 1],
    "string": ["=1+1", "007", "é", "a,b", "12"],
}


@pytest.mark.parametrize(
    "extension", ["safetensors", "npy", "parquet", "csv", "txt", "bin", "tsv.gz"]
)
def test_an_export_loads_back_the_same(remote, tmp_path, extension):
    rows = np.random.default_rng(1).normal(size=(5, 3)) * [1, 1e-3, 1e3]
    path = tmp_path / f"t.{extension}"
    for kind, keys in KEYS.items():
        for dtype in ("float32", "float16", "bfloat16", "int8"):
            table = remote.load(f"{kind}-{dtype}", rows, keys=keys, dtype=dtype)
            assert table.export(path) == remote._status().version
            back = remote.load(f"{table.name}-back", path)
            assert contents(back) == contents(table)
            assert back.info().key_type == table.info().key_type
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"num_rows": 5000, "dtype": "float16"}, hotrows.Adam(0.1)),
        ({"placement": "host", "cache_bytes": 1 << 16}, hotrows.Adagrad(0.1, lr_decay=0.1)),
        ({"key_type": "string", "dtype": "bfloat16"}, hotrows.RowwiseAdagrad(0.1)),
        ({"dtype": "float16"}, hotrows.SGD(0.001)),
    ],
    ids=["dense", "host", "strings", "sgd"],
)
def test_training_resumes_from_an_export_bit_for_bit(db, tmp_path, settings, optimizer):
    rng = np.random.default_rng(2)

    def train(*tables):
        for _ in range(3):
            ids, grads = rng.integers(5000, size=3000), rng.normal(size=(3000, 67))
            ids = ids.astype(str).tolist() if "key_type" in settings else ids
            for table in tables:
                table.update(ids, grads)
                if "num_rows" not in settings:
                    table.delete(ids[:100])

    first = db.create_table("a", dim=67, init=hotrows.Normal(0.1), optimizer=optimizer, **settings)
    train(first)
    first.export(tmp_path / "a.safetensors", state=True)
    db.create_table("b", dim=1, optimizer=hotrows.SGD(9))
    second = db.load("b", tmp_path / "a.safetensors", replace=True)
    train(first, second)
    assert first.info().steps == second.info().steps == 6
    (keys, rows), (other_keys, other_rows) = first.to_numpy(), second.to_numpy()
    assert keys.tolist() == other_keys.tolist() and same_bits(rows, other_rows)


def test_training_resumes_from_before_its_first_step(local, tmp_path):
    first = local.create_table("a", dim=2, init=hotrows.Normal(0.1), optimizer=hotrows.Adam())
    first.put([1], [[0.1, 0.2]])
    first.export(path := tmp_path / "a.safetensors", state=True)
    local.create_table("b", dim=2, dtype="float16", optimizer=hotrows.SGD(9))
    second = local.load("b", path, replace=True)
    for table in (first, second):
        table.update([1, 2], np.ones((2, 2)))
    assert same_bits(first.to_numpy()[1], second.to_numpy()[1])


def test_state_that_the_table_cannot_use_is_left_out_aloud(local, tmp_path):
    table = make(local, optimizer=hotrows.Adam())
    table.update([0], [[0, 0]])
    table.export(path := tmp_path / "t.safetensors", state=True)
    with pytest.warns(UserWarning, match="leaving out its optimizer state"):
        served = local.load("u", path, optimizer=hotrows.SGD())
    assert (rows_of(served), served.info().steps) == (T, 0)


def test_an_export_that_fails_leaves_the_older_file(db, tmp_path):
    table = db.load("t", T[:2], keys=["sea", "a\nb"])
    (path := tmp_path / "t.txt").write_text("older")
    with pytest.raises(InvalidRequest, match=r"a\\nb"):
        table.export(path)
    with pytest.raises(InvalidRequest, match="state=True needs safetensors"):
        table.export(path, state=True)
    db.drop_table("t")
    with pytest.raises(hotrows.NotFound):
        table.export(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["older"]


def test_an_export_is_of_one_version(remote, tmp_path, threads):
    ids, start = np.arange(20_000), remote._status().version
    table = remote.create_table("t", dim=64, num_rows=len(ids), optimizer=hotrows.SGD(1))
    writes = threads.submit(
        lambda: [table.update(ids, -np.ones((len(ids), 64))) for _ in range(20)]
    )
    for _ in range(5):
        version = table.export(tmp_path / "t.npy")
        assert (np.load(tmp_path / "t.npy") == version - start).all()
    writes.result()


def test_a_replacement_of_another_kind_is_warned_of(local, recwarn):
    local.load("t", T[:1], keys=["sea"])
    with pytest.warns(UserWarning, match="has string keys, but what replaces it.* is dense"):
        local.load("t", T, replace=True)
    local.load("t", T[:1], keys=[7], key_type="int64", replace=True)
    assert not recwarn
