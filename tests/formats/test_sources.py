"""These tests cover format detection, options, damage and changing files for every source."""

import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from binary_support import ROWS, assert_rejected, chunks_of, pairs, read, table_metadata, write

from hotrows import InvalidRequest
from hotrows._files.detect import open_source
from hotrows._files.source import ReadOptions

KEYS = ["a", "bb", "é"]


def sample(folder, format):
    path = folder / f"t.{format}"
    if format != "npz":
        return write(path, table_metadata(key_type="string"), KEYS, ROWS)
    np.savez_compressed(path, keys=KEYS, rows=ROWS)
    return path


def hugectr(folder, keys, rows):
    np.array(keys, "<i8").tofile(folder / "key")
    rows.tofile(folder / "emb_vector")
    return folder


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "parquet"])
def test_the_format_is_detected_from_the_content(tmp_path, monkeypatch, format):
    path = sample(tmp_path, format).rename(tmp_path / "T.CSV")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read("~/T.CSV").found.format == format
    assert pairs(path, format=format, dim=2) == (KEYS, ROWS.tolist())
    assert_rejected(path, "2 values, but dim=3", dim=3)
    assert_rejected(path, "delimiter= does not apply", delimiter=",")


@pytest.mark.parametrize("name", ["m.npy", "m.parquet", "m.pt", "m.npy.gz", "key"])
@pytest.mark.parametrize("format", ["csv", "tsv", "word2vec", "word2vec-binary"])
def test_text_loads_back_under_the_name_of_another_format(tmp_path, name, format):
    path = write(tmp_path / name, table_metadata(key_type="string"), KEYS, ROWS, format=format)
    assert pairs(path) == (KEYS, ROWS.tolist())
    write(path, table_metadata(num_rows=3), None, ROWS, format=format)
    assert pairs(path)[1] == ROWS.tolist()


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "parquet"])
def test_damage_is_rejected_or_harmless(tmp_path, format):
    path = sample(tmp_path, format)
    whole = path.read_bytes()
    # Damage to a header's padding is skipped.
    places = np.flatnonzero(np.frombuffer(whole, np.uint8) != ord(" "))
    random = np.random.default_rng(0)
    for size in random.choice(places[1:], 15):
        path.write_bytes(whole[:size])
        assert_rejected(path, "cut short|header|does not start")
    for place in random.choice(places, 50):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            table = read(path, key_column="key" if format == "parquet" else None)
        except InvalidRequest as error:
            assert str(error).startswith(str(path))
        else:
            if format in ("npz", "parquet"):  # The others have no checksums.
                assert table.rows.tolist() == ROWS.tolist()


def test_a_hugectr_model_loads(tmp_path):
    assert pairs(hugectr(tmp_path, [5, -1, 7], ROWS)) == ([5, -1, 7], ROWS.tolist())
    assert read(tmp_path, key_type="uint64").keys == [5, 2**64 - 1, 7]
    assert_rejected(tmp_path / "emb_vector", "is a folder")
    assert_rejected(hugectr(tmp_path, [5, 6, 7], ROWS[:2]), "16 bytes .* 3 keys")
    assert_rejected(hugectr(tmp_path, [], ROWS[:0]), "pass dim=")
    assert read(tmp_path, dim=2).keys == []
    (tmp_path / "key").write_bytes(bytes(9))
    assert_rejected(tmp_path, "'key' is cut short")
    (tmp_path / "key").unlink()
    assert_rejected(tmp_path, "key: .*No such file")


@pytest.mark.parametrize("count", [7, 8])
def test_hugectr_keys_of_32_bits_are_not_paired_up(tmp_path, count):
    keys, rows = np.arange(count) * 3, np.ones((count, 2), "f4")
    hugectr(tmp_path, keys, rows)
    assert_rejected(tmp_path, "2 values, but dim=1", dim=1)
    keys.astype("<u4").tofile(tmp_path / "key")
    assert_rejected(tmp_path, "seems to hold uint32 keys; pass dim=2")
    assert pairs(tmp_path, dim=2) == (keys.tolist(), rows.tolist())
    (keys + 2**31).astype("<u4").tofile(tmp_path / "key")
    assert_rejected(tmp_path, "only if 'key' holds uint32", dim=2)


def test_hugectr_keys_of_64_bits_load_with_or_without_dim(tmp_path):
    hashes = np.random.default_rng(0).integers(2**63, size=20).tolist()
    rows = np.ones((20, 2), "f4")
    for keys in hashes, [(n % 3 + 1) << 32 | n + 9 for n in range(20)]:
        assert read(hugectr(tmp_path, keys, rows)).keys == keys
    keys = [(n + 100) << 32 | n for n in range(20)]
    assert_rejected(hugectr(tmp_path, keys, rows), "or dim=2 if they are int64")
    assert read(tmp_path, dim=2).keys == keys


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.npy", b"", "is empty"),
        ("t.NPY", b"1,2\n\0", "no valid .npy header"),
        ("t.Safetensors", b"<html>Not found</html>", "does not start as safetensors"),
        ("t.pq", b"PAR1", "not Parquet"),
        ("t.npz", b"Not found\n", "not a zip file"),
        ("t.npy.gz", gzip.compress(b"\x93NUMPY", mtime=0), "unpack it"),
        ("t.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
    ],
    ids=range(8),
)
def test_misleading_files_get_specific_errors(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert_rejected(tmp_path / name, message)


def test_unreadable_paths_are_rejected(tmp_path):
    assert_rejected(tmp_path / "gone.npy", "No such file")
    assert_rejected(tmp_path, "must hold Parquet parts")
    assert_rejected(tmp_path, "is a folder", format="csv")
    os.mkfifo(tmp_path / "pipe")
    assert_rejected(tmp_path / "pipe", "not a regular file")
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", "1,2\n")
    assert_rejected(tmp_path / "t.zip", "unpack it")
    for path, message in ("", "not a path"), ("a\0", "not a path"), ("s3://b/t", "only local"):
        with pytest.raises(InvalidRequest, match=message):
            read(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "hdf5"}, "one of npy, npz, safetensors, torch, parquet, hugectr, csv"),
        ({"format": 1}, "format must be a string"),
        ({"dim": "2"}, "dim must be an integer"),
        ({"key_type": int}, "key_type must be one of"),
        ({"key_type": "string"}, "it has none"),
        ({"key_column": True}, "key_column must be"),
        ({"key_column": 2}, "not one of the columns, 0 to 1"),
        ({"key_column": 0, "keys": [1]}, "not both"),
        ({"vector_column": []}, "vector_column must be"),
        ({"header": "yes"}, "True or False"),
        ({"header": False}, "header= does not apply"),
        ({"tensor": "w"}, "tensor= does not apply"),
    ],
)
def test_wrong_options_are_rejected(tmp_path, options, message):
    np.save(tmp_path / "t.npy", ROWS)
    assert_rejected(tmp_path / "t.npy", message, **options)


def test_text_goes_to_the_text_readers_and_can_be_given_keys(tmp_path):
    (path := tmp_path / "t").write_text("PAR1,1.5,2\nPAR2,3,4.5\n")
    assert pairs(path) == (["PAR1", "PAR2"], [[1.5, 2], [3, 4.5]])
    path.write_text("1.5,2.5\n3.5,4.5\n")
    assert read(path, keys=[8, 9], key_type="string").keys == ["8", "9"]


@pytest.mark.parametrize("format", ["npy", "parquet", "csv"])
def test_a_file_that_changes_is_rejected(tmp_path, format):
    source = open_source(path := sample(tmp_path, format), ReadOptions())
    assert sum(len(chunk.rows) for _ in range(2) for chunk in source.chunks()) == 6
    sample(tmp_path, format)
    with pytest.raises(InvalidRequest, match="changed while"):
        next(source.chunks())
    path.unlink()
    with pytest.raises(InvalidRequest, match="changed while"):
        next(source.chunks())


def test_a_file_truncated_during_a_read_is_reported_as_changed(tmp_path):
    with chunks_of(1):
        chunks = open_source(path := sample(tmp_path, "npy"), ReadOptions()).chunks()
        next(chunks)
        os.truncate(path, 10)
        with pytest.raises(InvalidRequest, match="changed while"):
            next(chunks)


def test_only_parquet_and_checkpoints_need_libraries(tmp_path):
    (tmp_path / "t.pt").write_bytes(b"?")
    code = """if True:
        import sys
        sys.modules.update(pyarrow=None, torch=None, safetensors=None)
        from hotrows import InvalidRequest
        from hotrows._files import detect, source, target
        for path in sys.argv[1:]:
            try:
                print(next(detect.open_source(path, source.ReadOptions()).chunks()).rows.sum())
            except InvalidRequest as error:
                print(str(error).split("`")[1])
    """
    paths = [sample(tmp_path, "safetensors"), sample(tmp_path, "parquet"), tmp_path / "t.pt"]
    printed = subprocess.check_output([sys.executable, "-c", code, *paths], text=True)
    assert printed.splitlines() == ["21.0", "pip install pyarrow", "pip install torch"]
