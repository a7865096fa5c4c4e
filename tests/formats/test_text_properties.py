"""These tests export, reformat and damage random tables, and read them in blocks of any size."""

import csv
import gzip
import io
import random

import numpy as np
import pytest
from text_support import blocks_of, exported, load

from hotrows import InvalidRequest
from hotrows._files.text import SINKS

LETTERS = "ab01.-'\",;|#=[]é\xa0\x85\u2028\ufeff\U0001f600"
ROUNDS = 25


def random_rows(rng, count):
    values = np.random.default_rng(rng.getrandbits(32)).normal(size=(count, rng.choice([1, 2, 5])))
    return (values * rng.choice([1e-9, 1, 1, 10])).astype("f4")


def random_keys(rng, key_type, letters):
    def one():
        if key_type == "string":
            return "".join(rng.choices(letters, k=rng.randint(1, 5)))
        key = rng.getrandbits(rng.choice([4, 40, 64]))
        return key - 2**64 if key_type == "int64" and key >= 2**63 else key

    sure = {"string": "word", "int64": -1, "uint64": 2**64 - 1}[key_type]
    return list(dict.fromkeys([*(one() for _ in range(rng.randint(2, 6))), sure]))


def random_blocks(rng):
    return blocks_of(rng.choice([rng.randint(8, 120), 4096]))


@pytest.mark.parametrize("format", SINKS)
def test_exports_load_back(tmp_path, format):
    rng = random.Random(format)
    letters = LETTERS + (" \t\r\n\n\0" if format in ("csv", "tsv") else "")
    for _ in range(ROUNDS):
        key_type = rng.choice(["int64", "uint64", "string", "string"])
        keys = random_keys(rng, key_type, letters)
        rows = random_rows(rng, len(keys))
        data = exported(format, keys, rows, key_type, zipped=rng.random() < 0.2)
        with random_blocks(rng):
            loaded = load(tmp_path, data)
        assert (loaded.found.format, loaded.content) == (format, (key_type, keys, rows.tolist()))


def as_saved(rng, keys, rows):
    """Return a CSV with a random mix of formatting conventions."""
    delimiter, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    table = [[key, *map(repr, row)] for key, row in zip(keys, rows.tolist(), strict=True)]
    names = ["id", *rng.choice([range(rows.shape[1]), "vwxyz"[: rows.shape[1]]])]
    if rng.random() < 0.2:
        table, names = [[key, f"[{', '.join(row)}]"] for key, *row in table], ["id", "vector"]
    elif rng.random() < 0.4:
        table = [[key, *(cell.replace(".", ",") for cell in row)] for key, *row in table]
    table.insert(0, names)
    if rng.random() < 0.3:
        table = [[index - 1 if index else "", *row] for index, row in enumerate(table)]
    if rng.random() < 0.3:
        table = [[*row, ""] for row in table]
    if rng.random() < 0.3:
        table.insert(0, ["Vectors of May 2024"])
    for _ in range(rng.randint(0, 2)):
        table.insert(rng.randint(0, len(table)), [])
    out = io.StringIO(f"sep={delimiter}{end}" if rng.random() < 0.2 else "", newline="")
    out.read()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(table)
    text = out.getvalue().removesuffix(rng.choice([end, ""]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def test_formatting_conventions_do_not_change_the_table(tmp_path):
    rng = random.Random(1)
    for _ in range(ROUNDS):
        key_type = rng.choice(["int64", "uint64", "string"])
        keys = random_keys(rng, key_type, LETTERS)
        # A byte order mark suggests concatenated files only at the start of a line.
        keys = [f"x{key}" if str(key).startswith("\ufeff") else key for key in keys]
        rows = random_rows(rng, len(keys))
        data = as_saved(rng, keys, rows)
        with random_blocks(rng):
            assert load(tmp_path, data).content == (key_type, keys, rows.tolist()), data


def damaged(rng, data, format):
    """Damage a file only in detectable ways. A changed digit would just be another number."""
    at = rng.randrange(len(data))
    if rng.random() < 0.3:
        packed = bytearray(gzip.compress(data, mtime=0))
        packed[at % len(packed)] ^= 1 << rng.randrange(8)
        return bytes(packed[: rng.choice([None, at])])
    if format == "word2vec-binary":
        return data[:at]
    mark = {"csv": b",", "tsv": b"\t", "word2vec": b" "}[format]
    lines = [line.split(mark) for line in data.splitlines()]
    line = rng.choice(lines[1:])
    cell = rng.randrange(1, len(line))
    line[cell : cell + 1] = rng.choice(
        [[], [line[cell]] * 2, [b""], [b"nan"], [b"1e99"], [line[cell] + b"x"], [b"\xff"], [b'"']]
    )
    return b"\n".join(map(mark.join, lines))


@pytest.mark.parametrize("format", SINKS)
def test_damage_is_rejected_or_harmless(tmp_path, format):
    rng = random.Random(format)
    assert_rejected = 0
    for _ in range(ROUNDS):
        key_type = rng.choice(["int64", "string"])
        keys = random_keys(rng, key_type, "abcé")
        rows = random_rows(rng, len(keys))
        data = damaged(rng, exported(format, keys, rows, key_type), format)
        try:
            with random_blocks(rng):
                assert load(tmp_path, data).content == (key_type, keys, rows.tolist()), data
        except InvalidRequest as error:
            assert str(error).startswith(str(tmp_path))
            assert_rejected += 1
    assert assert_rejected > ROUNDS // 2
