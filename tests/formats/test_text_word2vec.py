"""These tests load word2vec, fastText and GloVe files, and cover what all text formats share."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys

import numpy as np
import pytest
from text_support import blocks_of, error_message, load, read

from hotrows import InvalidRequest
from hotrows._files.source import ReadOptions
from hotrows._files.text import open_text
from support import data_file

SEA = ("string", ["sea", "ice"], [[1.5, 2], [3, -4]])


def binary(keys, rows, end=b"\n", count=None):
    rows = np.array(rows, "<f4")
    records = (key + b" " + row.tobytes() + end for key, row in zip(keys, rows, strict=True))
    return b"%d %d\n" % (count or len(rows), rows.shape[1]) + b"".join(records)


def test_files_that_gensim_ships_load_as_it_reads_them():
    folder = data_file("vectors")
    for name, expected in json.loads((folder / "expected.json").read_text())["files"].items():
        options = {}
        if expected["encoding"] != "utf-8":
            with pytest.raises(InvalidRequest, match=r"line 150: invalid UTF-8.*encoding="):
                read(folder / name)
            options = {"encoding": expected["encoding"]}
        source, keys, rows = read(folder / name, **options)
        assert source.found.format == expected["format"].removesuffix("-text").removesuffix("-vec")
        assert rows.shape == (expected["rows"], expected["dim"])
        assert (keys[0], keys[-1]) == (expected["first_key"], expected["last_key"])
        assert rows[0, :4].tolist() == expected["first_values"]
        assert rows[-1, :4].tolist() == expected["last_values"]
        assert rows.sum(dtype="f8") == pytest.approx(expected["sum_float64"], abs=1e-6)


def test_keys_may_have_spaces(tmp_path):
    loaded = load(tmp_path, "sea 1 2\nice cap 3 4\np\xa0q 5 6\n")
    assert loaded.content == ("string", ["sea", "ice cap", "p\xa0q"], [[1, 2], [3, 4], [5, 6]])
    assert load(tmp_path, '. .  . 1 2\n, 3 4\n" 5 6\n').keys == [". .  .", ",", '"']
    assert load(tmp_path, "2 1\n5 1\n7 up 2\n").keys == ["5", "7 up"]


def test_a_number_at_the_end_of_a_key_may_be_a_value_too_many(tmp_path):
    text = "sea 1 2\napollo 11 3 4\nice 5 6\n"
    assert error_message(tmp_path, text).startswith("line 2: more than 2 values, unless the key is")
    assert load(tmp_path, text, dim=2).keys == ["sea", "apollo 11", "ice"]
    assert error_message(tmp_path, text, dim=1) == "line 1: its dim is 2, not dim=1"


def test_a_key_truncated_within_a_character_is_rejected(tmp_path):
    data = binary([b"tea", b"caf\xc3"], [[1, 2], [3, 4]])
    assert error_message(tmp_path, data).startswith("invalid UTF-8 in record 2")
    assert load(tmp_path, data, encoding="latin-1").keys == ["tea", "caf\xc3"]


@pytest.mark.parametrize("size", [4, 1000])
@pytest.mark.parametrize("declared", [0, 1, 3])
def test_the_declared_count_is_checked(tmp_path, declared, size):
    message = f"the header declares {declared} rows, but the file has 2"
    data = binary([b"a", b"b"], [[1, 2], [3, 4]])
    with blocks_of(size):
        assert error_message(tmp_path, f"{declared} 2\nsea 1.5 2.5\nice 3.5 4.5\n") == message
        assert error_message(tmp_path, b"%d" % declared + data[1:]) == message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_impossible_count_is_rejected_at_open(tmp_path, pack):
    for data in (b"9000000000 1\n" + b"a 1\n" * 9, binary([b"a"] * 9, [[1]] * 9, count=9 * 10**9)):
        (tmp_path / "t").write_bytes(pack(data))
        with blocks_of(8), pytest.raises(InvalidRequest, match="9000000000 rows, but .* has 9"):
            open_text(tmp_path / "t", ReadOptions())


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("glove", "sea 1.5 2\nice 3 -4"),
        ("glove", "\ufeff\r\nsea  1.5\t2 \r\n\r\n ice +3 \u22124\r\n"),
        ("glove", "sea 1.5 2\rice 3 -4\r"),
        ("glove", "sea 1.5 2\nice 3 -4\n".encode("utf-16")),
        ("glove", "sea 1.5 2\nice 3 -4\n".encode("utf-32")),
        ("word2vec", "2 2\nsea 15e-1 2 \nice 3 -4 \n\n"),
        ("word2vec", b"\xfe\xff" + "2 2\r\nsea 1.5 2\r\nice 3 -4".encode("utf-16-be")),
        ("word2vec-binary", binary([b"sea", b"ice"], SEA[2])),
        ("word2vec-binary", binary([b"sea", b"ice"], SEA[2], end=b"")),
    ],
)
def test_the_text_format_is_detected_from_the_content(tmp_path, format, content):
    data = content.encode() if isinstance(content, str) else content
    for size, name, packed in ((1, "T.CSV", data), (99, "t.bin", gzip.compress(data))):
        with blocks_of(size):
            loaded = load(tmp_path, packed, name)
        assert (loaded.found.format, loaded.content) == (format, SEA)


def test_values_are_rounded_by_way_of_float64(tmp_path):
    cells = ["1.00000005960464477539062500000001", "7.038531e-26", "1e-60", "3.4028235e38"]
    loaded = load(tmp_path, "a " + " ".join(cells))
    assert loaded.rows[0].tolist() == [np.float32(float(cell)) for cell in cells]


def test_lines_of_only_numbers_may_or_may_not_have_keys(tmp_path):
    np.savetxt(tmp_path / "t", [[1.5, 2], [3, 4.5]], header="two by two")
    assert read(tmp_path / "t").content == (None, None, [[1.5, 2], [3, 4.5]])
    text = "7 0.5 1\n9 2 3\n"
    assert "pass key_column=0, or key_column=False" in error_message(tmp_path, text)
    assert load(tmp_path, text, key_column=0).keys == load(tmp_path, text, format="glove").keys
    assert load(tmp_path, text, key_column=0).content == ("int64", [7, 9], [[0.5, 1], [2, 3]])
    assert load(tmp_path, "1 2\n3 4\n", key_column=False).rows.tolist() == [[1, 2], [3, 4]]
    assert load(tmp_path, "1 2\n3 4\n", format="glove").keys == [1, 3]


def test_ids_that_savetxt_wrote_as_floats_are_detected(tmp_path):
    ids, rows = [10, -3, 0, 2**53 - 1], np.arange(8).reshape(4, 2) + 0.5
    np.savetxt(path := tmp_path / "t", np.c_[ids, rows])
    assert read(path, key_type="int64").content == ("int64", ids, rows.tolist())
    for values, header in (rows, ""), (rows, "x y id"), (rows * 2, "x y id"):
        np.savetxt(path, np.c_[values, ids], header=header)
        with pytest.raises(InvalidRequest, match="pass delimiter=' ' and key_column=2"):
            read(path)
        loaded = read(path, delimiter=" ", key_column=2, key_type="int64")
        assert loaded.content == ("int64", ids, values.tolist())


@pytest.mark.parametrize("top", [[0, 0], [0, 1], [3, 5]])
def test_a_first_row_of_two_integers_is_no_count_line(tmp_path, top):
    np.savetxt(tmp_path / "t", rows := [top, [0.5, 1.5], [2.5, 3.5]], fmt="%g")
    assert read(tmp_path / "t").content == (None, None, rows)


def test_word2vec_may_have_a_word_among_ids(tmp_path):
    assert load(tmp_path, "4 1\n</s> 1\n7 1\n8 1\n9 1\n").keys == ["</s>", "7", "8", "9"]


def test_options_apply_to_glove_files(tmp_path):
    assert load(tmp_path, "word x y\nsea 1.5 2\nice 3 -4", header=True).content == SEA
    assert load(tmp_path, "sea 1,5 2\nice 3 -4", decimal=",").content == SEA
    assert load(tmp_path, "sea 1.5 2\nice 3 -4".encode("utf-16-le"), encoding="utf-16-le").keys


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("Dear all,\nthere are no vectors here.\n", {}, "not a table in any format"),
        ('{"a": [1, 2],\n "b": [3, 4]}\n', {}, "it is JSON"),
        ('{"id": "a", "v": [1, 2]}\n{"id": "b", "v": [3, 4]}\n', {}, "it is JSON"),
        ('[\n {"id": "a", "v": [1, 2]}]', {}, "it is JSON"),
        ("[[1, 2], [3, 4]]", {}, "it is JSON"),
        (bz2.compress(b"a 1 2\n"), {}, "compressed with bzip2"),
        (lzma.compress(b"a 1 2\n", preset=0), {"format": "glove"}, "compressed with xz"),
        ("a 1 2".encode("utf-16-be"), {}, "encoding='utf-16-be'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "not text, nor another format"),
        ("a 1 2".encode("utf-16-le"), {}, "encoding='utf-16-le'"),
        ("a 1 2\n\nb 3\nc 5 6\n", {}, "line 3: 'b 3' has 1 values, not 2"),
        ("2 2\na 0.1 0.2\nb 0.1 0.x\n", {}, "line 3: '0.x' is not a number"),
        ("a 1 2\nb nan 4\n", {}, "line 2: 'nan' is not a finite number"),
        ("a 1 2\nb 3 -1e39\n", {}, "line 2: '-1e39' is beyond the range of float32"),
        ("a 1 2\nb 3 4c 5 6\nd 7 8\n", {}, "line 2: more than 2 values"),
        ("word 0 1 2\na 0.5 0.5 0.5\n", {}, "line 1: 'word 0 1 2' may be a header or a row"),
        ("a 1\n" + "k" * 1025 + " 2\n", {}, "over the limit of 1,024 bytes"),
        ('a 1 2\n"b c" 3 4\n', {}, "line 2: the key is in quotes; pass delimiter=' '"),
        ('"a" 1 2\n"b" 3 4\n', {}, "line 1: the key is in quotes"),
        ("1 0\na\n", {}, "line 1: dim must be from 1 to 16,384, not 0"),
        ("2 1\n1.0 5\n2.0 6\n", {}, "line 2: the key '1.0' looks like an integer"),
        (b"a 1\nb 2\n\xc3", {}, "line 3: invalid UTF-8 (byte 0xC3)"),
        ("a 1\nb 2\n".encode("utf-16")[:-1], {}, "line 2: invalid UTF-16"),
        (gzip.compress(b"a 1 2\n")[:-3], {}, "the gzip data is truncated"),
        (gzip.compress(b"a 1 2\n")[:-8] + bytes(8), {}, "the gzip data is damaged"),
        (binary([b"a", b"b"], [[1], [2]])[:-2], {}, "record 2 is cut short"),
        (binary([b"a", b"b"], [[1], [np.inf]]), {}, "record 2: inf is not a finite number"),
        (binary([b"a", b""], [[1], [2]]), {}, "record 2: the key is blank"),
        (binary([b"a"], [[1]]), {"header": True}, "header= does not apply to binary word2vec"),
        ("a 1\n", {"format": "word2vec"}, "line 1: not the count of rows and the dim"),
        ("a 1\n", {"tensor": "x"}, "tensor= does not apply"),
        ("a,1\n", {"keys": np.arange(2)}, "keys= does not apply"),
        ("a 1\n", {"vector_column": 1}, "vector_column= does not apply"),
        ("a 1\n", {"encoding": "base64"}, "encoding='base64' is not a text encoding"),
        ("\ufeffa 1\n", {"encoding": "cp1252"}, "its byte order mark says utf-8"),
        ("a,1\n", {"delimiter": ",,"}, "delimiter= must be one ASCII mark"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) and value.isascii() else "",
)
def test_bad_files_get_specific_errors(tmp_path, content, options, message):
    assert message in error_message(tmp_path, content, **options)


def test_an_endless_line_is_not_kept_in_memory(tmp_path):
    data = gzip.compress(b"a 1\n" + b"b" * (9 << 20), 1)
    assert error_message(tmp_path, data).startswith("line 2: longer than")


def test_rows_are_located_by_line_or_record(tmp_path):
    with blocks_of(5):
        source = load(tmp_path, "\n3 1\na 1\n\n\nb 2\nc 3").source
        assert [source.describe_row(row) for row in range(3)] == ["line 3", "line 6", "line 7"]
        source = load(tmp_path, 'Title\nkey,v\n"a\n\nb",1\n,\nc,2\n').source
        assert [source.describe_row(row) for row in range(2)] == ["line 3", "line 7"]
        assert load(tmp_path, binary([b"a", b"a"], [[1], [2]])).source.describe_row(1) == "record 2"


def test_pyarrow_is_imported_only_for_a_file():
    program = (
        "import sys; sys.modules['pyarrow'] = None\n"
        "from hotrows._files import text; text.open_text('t', None)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "InvalidRequest" in done.stderr and "pip install pyarrow" in done.stderr
