"""These tests load text files that were appended to or concatenated."""

import numpy as np
import pytest
from text_support import blocks_of, error_message, exported, load

ROWS = [[0.5, 1.5], [2.5, 3.5]]


def rows(key, mark, count):
    return "".join(f"{key.format(row)}{row}.5{mark}0.25\n" for row in range(count))


@pytest.mark.parametrize("count", [2, 120])
@pytest.mark.parametrize(
    ("header", "again", "key", "options"),
    [
        ("word,0,1", "word,0,1", "w{},", {}),
        ("word,0,1", '"word","0","1"', "w{},", {}),
        ("word,0,1", "\ufeffword,0,1", "w{},", {"key_type": "string"}),
        ("\ufeffword,0,1,", "\ufeffword,0,1,", "w{},", {}),
        ("id,0,1", "id,0,1", "{},", {}),
        ("id,0,1", "id,0,1", "{},", {"key_type": "string"}),
        ("id,x,y", "id,x,y", "{},", {}),
        (",0,1", ",0,1", "{},", {}),
        ("0,1", "0,1", "", {"header": True}),
        ("0,1", "0,1", "w{},", {}),
        ("word 0 1", "word 0 1", "w{} ", {"header": True}),
        ("# x y", "# x y", "", {}),
    ],
)
def test_a_header_that_repeats_is_rejected(tmp_path, header, again, key, options, count):
    body = rows(key, "," if "," in header else " ", count)
    with blocks_of(500):
        message = error_message(tmp_path, f"{header}\n{body}{again}\n{body}", **options)
    assert message.startswith(f"line {count + 2}: the header of line 1 repeats")


def test_a_repeated_header_is_not_mistaken_for_a_row(tmp_path):
    assert "may be a header" in error_message(tmp_path, "1,2,3\n0.5,1.5,2.5\n" * 2)


def test_a_row_that_equals_the_header_loads_under_other_names(tmp_path):
    body = "0.5,1.5\n0,1\n"
    assert "give the columns other names" in error_message(tmp_path, "0,1\n" + body, header=True)
    assert load(tmp_path, "v0,v1\n" + body).rows.tolist() == [[0.5, 1.5], [0, 1]]
    assert load(tmp_path, "0,1\n0.5,1.5\n0.0,1.0\n", header=True).rows[1].tolist() == [0, 1]


@pytest.mark.parametrize(("format", "place"), [("word2vec", "line 4"), ("word2vec-binary", "rec")])
def test_a_second_count_line_is_rejected(tmp_path, format, place):
    data = exported(format, [7, 8], np.array(ROWS, "f4"), "int64")
    message = error_message(tmp_path, data * 2)
    assert message.startswith(place) and "the header repeats" in message


def test_at_dim_1_a_row_may_look_like_the_count_line(tmp_path):
    assert load(tmp_path, "2 1\n5 3\n2 1\n").content == ("int64", [5, 2], [[3], [1]])
    assert "declares 1 rows, but the file has 3" in error_message(tmp_path, "1 1\na 3\n1 1\nb 4\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        ("a,0.5,1.5\n", '"b,c",2.5,3.5', ["a", "b,c"]),
        ("id\tx\ty\n7\t0.5\t1.5\n", "8\t2.5\t3.5\n", [7, 8]),
        ("a 0.5 1.5\r\n", "b 2.5 3.5\r\n", ["a", "b"]),
        ("0.5,1.5\n", "2.5,3.5\n", None),
    ],
)
def test_files_that_each_had_a_byte_order_mark_load_as_one(tmp_path, first, second, keys, encoding):
    for size in 3, 1000:
        with blocks_of(size):
            loaded = load(tmp_path, first.encode(encoding) + second.encode(encoding))
        assert loaded.content[1:] == (keys, ROWS)


@pytest.mark.parametrize("mark", ", ")
def test_a_byte_order_mark_in_a_file_that_starts_with_none_is_ambiguous(tmp_path, mark):
    text = "a,0.5,1.5\n\ufeffb,2.5,3.5\n".replace(",", mark)
    message = error_message(tmp_path, text)
    assert message.startswith("line 2: ") and "byte order mark" in message
    assert load(tmp_path, text, encoding="utf-8-sig").content == ("string", ["a", "b"], ROWS)
    assert load(tmp_path, text, key_type="string").keys == ["a", "\ufeffb"]


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_byte_order_mark_in_quotes_or_under_a_count_line_is_part_of_the_key(tmp_path, start):
    for text in 'a,0.5\n"\ufeffa",1.5\n', "2 1\na 0.5\n\ufeffa 1.5\n":
        assert load(tmp_path, start + text).keys == ["a", "\ufeffa"]
