"""These tests check that exports are atomic, load back unchanged and open in other libraries."""

import errno
import gzip
import os
import stat

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from binary_support import ROWS, chunks_of, pairs, read, seeded, table_metadata, write
from hypothesis import given
from hypothesis import strategies as st

from hotrows import Adam, Error, InvalidRequest, StorageError
from hotrows._common.chunks import Chunk
from hotrows._files.target import ExportTarget

FORMATS = ["safetensors", "npy", "parquet"]
KEYS = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "uint64": st.integers(0, 2**64 - 1),
    "string": st.text("a7 \n\0é\U0001f600", max_size=4).map(lambda key: key.rstrip("\0")),
}


@pytest.mark.parametrize("format", FORMATS)
@seeded(25)
@given(
    data=st.data(),
    kind=st.sampled_from(["dense", *KEYS]),
    dtype=st.sampled_from(["float32", "float16", "bfloat16", "int8"]),
    dim=st.integers(1, 4),
    step=st.integers(1, 5),
    chunk=st.integers(1, 400),
    resume=st.booleans(),
)
def test_a_table_loads_back_the_same(tmp_path, format, data, kind, dtype, dim, step, chunk, resume):
    keys = None if kind == "dense" else data.draw(st.lists(KEYS[kind], max_size=9, unique=True))
    count = 7 if keys is None else len(keys)
    sent = np.dtype(dtype.replace("int8", "float32"))
    random = np.random.default_rng(dim)
    # Any bits but the exponent's highest: subnormals and -0.0, and nothing that is not finite.
    bits = random.integers(0, 256, (count, dim * sent.itemsize), np.uint8)
    bits[:, sent.itemsize - 1 :: sent.itemsize] &= 0xBF
    rows = bits.view(sent)
    resume &= format == "safetensors" and dtype != "int8"
    state = random.random((count, 2 * dim), np.float32) if resume else None
    shape = (count, "int64") if keys is None else (None, kind)
    described = table_metadata(dim, *shape, dtype, *((Adam(), 12) if resume else ()))
    with chunks_of(chunk):
        table = read(write(tmp_path / f"t.{format}", described, keys, rows, state, step=step))
    assert (table.keys, table.found.key_type or "dense") == (keys, kind)
    assert table.rows.shape == rows.shape
    assert table.rows.astype(np.float32).tobytes() == rows.astype(np.float32).tobytes()
    assert table.found.dtype == ("float32" if (format, dtype) == ("npy", "bfloat16") else sent.name)
    assert table.found.about == (None if format == "npy" else described)
    assert table.found.has_state == resume
    if resume and count:
        assert table.state.tobytes() == state.tobytes()


def test_files_open_with_their_own_libraries(tmp_path):
    words, described = (
        ["ice cap", "a\nb", "é"],
        table_metadata(key_type="string", optimizer=Adam(), steps=1),
    )
    path = write(tmp_path / "t.safetensors", described, words, ROWS, np.tile(ROWS, 2))
    assert {name: a.tolist() for name, a in safetensors.numpy.load_file(path).items()} == {
        "key_ends": [7, 10, 12],
        "state": np.tile(ROWS, 2).tolist(),
        "rows": ROWS.tolist(),
        "key_bytes": list("".join(words).encode()),
    }
    write(path, table_metadata(key_type="string"), [], ROWS[:0])
    assert safetensors.numpy.load_file(path)["rows"].shape == (0, 2)
    records = np.load(write(tmp_path / "t.npy", described, words, ROWS))
    assert (records["key"].tolist(), records["row"].tolist()) == (words, ROWS.tolist())
    assert np.array_equal(
        np.load(write(tmp_path / "t.npy", table_metadata(2, 3), None, ROWS)), ROWS
    )
    table = pq.read_table(write(tmp_path / "t.parquet", described, words, ROWS))
    assert table.to_pydict() == {"key": words, "row": ROWS.tolist()}


def test_a_key_that_npy_would_change_is_rejected(tmp_path):
    with pytest.raises(InvalidRequest, match=r"t.npy: the key 'b\\x00' ends in a NUL"):
        write(tmp_path / "t.npy", table_metadata(key_type="string"), ["a", "c", "b\0"], ROWS)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "found"),
    [
        ("T.PQ", None, "parquet"),
        ("t.csv", "npy", "npy"),
        ("t.Tsv", None, "tsv"),
        ("t.csv.GZ", None, "csv"),
        ("t.w2v", None, "word2vec"),
        ("t.bin.gz", None, "word2vec-binary"),
    ],
)
def test_the_extension_or_format_picks_the_writer(tmp_path, name, format, found):
    path = write(
        tmp_path / name, table_metadata(key_type="string"), ["a", "b", "c"], ROWS, format=format
    )
    assert read(path).found.format == found
    assert pairs(path) == (["a", "b", "c"], ROWS.tolist())
    if name.lower().endswith(".gz"):
        assert gzip.decompress(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "format", "state", "message"),
    [
        ("t.h5", None, False, "one of .safetensors, .npy"),
        ("t.npy", "torch", False, "format must be one of safetensors, npy"),
        ("t.npy.gz", None, False, "leave .gz out"),
        ("t.parquet", None, True, "state=True needs safetensors"),
        ("gone/t.npy", None, False, "no folder"),
        (".", "npy", False, "not a regular file"),
    ],
)
def test_a_bad_target_is_rejected_at_once(tmp_path, name, format, state, message):
    with pytest.raises(InvalidRequest, match=message):
        ExportTarget(tmp_path / name, format, state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", [*FORMATS, "csv.gz"])
def test_the_older_file_remains_until_the_commit(tmp_path, format):
    described = table_metadata(key_type="string")
    path = write(tmp_path / f"t.{format}", described, ["a", "b", "c"], ROWS)
    older, target = path.read_bytes(), ExportTarget(path, None, False)
    chunk = Chunk(np.array(["z"], object), ROWS[:1])
    for count in 2, 1:
        target.begin(described, count)
        target.add(chunk)
        # A killed process would leave this.
        assert path.read_bytes() == older and len(os.listdir(tmp_path)) == 2
    target.commit()
    target.discard()
    target.begin(described, 2)
    target.add(chunk)
    with pytest.raises(Error, match="count of rows"):
        target.commit()
    target.discard()
    assert os.listdir(tmp_path) == [path.name] and pairs(path) == (["z"], [[1, 2]])


def test_a_disk_failure_is_reported_and_leaves_no_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = write(tmp_path / "t.npy", table_metadata(2, 3), None, ROWS)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="t.npy: .*No space left"):
        write(path, table_metadata(2, 3), None, -ROWS)
    assert os.listdir(tmp_path) == ["t.npy"] and pairs(path) == (None, ROWS.tolist())


def test_permissions_and_links_are_as_after_a_plain_write(tmp_path):
    (tmp_path / "plain").touch()
    path = write(tmp_path / "t.npy", table_metadata(2, 3), None, ROWS)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    (link := tmp_path / "latest.npy").symlink_to(path)
    write(link, table_metadata(2, 3), None, -ROWS)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert pairs(path) == (None, (-ROWS).tolist())
