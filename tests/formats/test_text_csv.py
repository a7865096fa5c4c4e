"""These tests load CSV and TSV files in the many forms that people save them in."""

import pytest
from text_support import blocks_of, error_message, load

ROWS = [[1.5, 2], [3, -4.25]]


def brief_id(value):
    return ascii(value)[:40] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    "content",
    [
        "key,v0,v1\nsea,1.5,2\nice,3,-4.25\n",
        "sea,1.5,2\nice,3,-4.25",
        "sea\t1.5\t2\nice\t3\t-4.25\n",
        "name|x|y\nsea|1.5|2\nice|3|-4.25\n",
        "\ufeffkey;v0;v1\r\nsea;1,5;2\r\nice;3;-4,25\r\n;;\r\n",
        "sea;1,5;2\nice;3;-4,25\n",
        "sep=;\nkey;v0;v1\nsea;1,5;2\nice;3;-4,25\n",
        'key,v0,v1\nsea,"1,5",2\nice,3,"-4,25"\n',
        "Vectors of 2024\n\nkey,v0,v1\n\nsea,1.5,2\n \nice,3,-4.25\n\n",
        "Vectors,,\nExported,2024,\n,,\nname,x,y\nsea,1.5,2\nice,3,-4.25\n",
        "Vectors, final, really\nkey,v0,v1\nsea,1.5,2\nice,3,-4.25\n",
        "# made by hand\nsea,1.5,2\nice,3,-4.25\n",
        ",name,v0,v1\n0,sea,1.5,2\n1,ice,3,-4.25\n",
        ",Unnamed: 0,word,0,1\n8,5,sea,1.5,2\n3,6,ice,3,-4.25\n",
        ",0,1\nsea,1.5,2\nice,3,-4.25\n",
        "0,1\nsea,1.5,2\nice,3,-4.25\n",
        "Vectors\nx\ty\nsea\t1.5\t2\nice\t3\t-4.25\n",
        '"V1" "V2"\n"sea" 1.5 2\n"ice" 3 -4.25\n',
        "word,0,1\n0,sea,1.5,2\n1,ice,3,-4.25\n",
        "0,sea,1.5,2\n1,ice,3,-4.25\n",
        "x,y,name\n1.5,2,sea\n3,-4.25,ice\n",
        '"key","v0","v1"\n"sea","1.5","2"\n"ice","3","-4.25"\n',
        "key,v0,v1\nsea,1.5,2,\nice,3,-4.25,,\n",
        'key,v0,v1,\nsea,1.5,2,""\nice,3,-4.25, \n',
        "key, v0, v1\nsea, 1.5, 2\nice, 3, -4.25\n",
        'id,embedding\nsea,"[1.5, 2]"\nice,"[3, -4.25]"\n',
        ',id,embedding\n0,sea,"[ 1.5\n 2. ]"\n1,ice,[ 3.   -4.25]\n',
        'sea,"{1.5,2}"\nice,"{3,-4.25}"\n',
        'sea,"[np.float32(1.5), np.float32(2.0)]"\nice,"[np.float32(3), np.float32(-4.25)]"\n',
        "sea,1.5 2\nice,3 -4.25\n",
        "sea\t1.5,2\nice\t3,-4.25\n",
        "key\tv0\tv1\r\nsea\t1.5\t2\r\nice\t3\t-4.25\r\n".encode("utf-16"),
    ],
    ids=brief_id,
)
def test_csv_dialects_give_the_same_table(tmp_path, content):
    for size in (13, 1000):
        with blocks_of(size):
            assert load(tmp_path, content).content == ("string", ["sea", "ice"], ROWS)


@pytest.mark.parametrize(
    ("content", "options", "keys"),
    [
        ("1.5,2\n3,-4.25\n", {}, None),
        ("x;y\n1,5;2\n3;-4,25\n", {}, None),
        (",0,1\n0,1.5,2\n1,3,-4.25\n", {}, None),
        ('embedding\n"[1.5, 2]"\n"[3, -4.25]"\n', {}, None),
        ("0,1\n1.5,2\n3,-4.25\n", {"header": True}, None),
        (",0,1\n0,1.5,2\n1,3,-4.25\n", {"key_column": 0}, [0, 1]),
        (",0,1\n0,1.5,2\n5,3,-4.25\n", {}, [0, 5]),
        (",movieId,0,1\n0,7,1.5,2\n1,9,3,-4.25\n", {}, [7, 9]),
        ("0,1\n0,1.5,2\n1,3,-4.25\n", {}, None),
        ("0,1\n7,1.5,2\n9,3,-4.25\n", {}, [7, 9]),
        ("1,2\n7,1.5,2\n9,3,-4.25\n", {"header": True, "key_column": 0}, [7, 9]),
        ('"V1" "V2"\n"1" 1.5 2\n"2" 3 -4.25\n', {}, [1, 2]),
        ("e\n7,[1.5 2]\n9,[3 -4.25]\n", {"header": True}, [7, 9]),
        ("film,0,1\n7,1.5,2\n9,3,-4.25\n", {"key_column": "film"}, [7, 9]),
        ("7,1.5,2\n9,3,-4.25\n", {"key_column": 0}, [7, 9]),
        ("id,v0,v1,title\n7,1.5,2,Up\n9,3,-4.25,\n", {}, [7, 9]),
        ("id,v10,v9\n7,2,1.5\n9,-4.25,3\n", {}, [7, 9]),
        ("id,,y\n7,1.5,2\n9,3,-4.25\n", {}, [7, 9]),
        (",id,x,,y\n,7,1.5,,2\n,9,3,,-4.25\n", {}, [7, 9]),
        ("k\tx\ty\nice cap\t1.5\t2\na b c\t3\t-4.25\n", {}, ["ice cap", "a b c"]),
        ("id,y,year,x\n7,2,1999,1.5\n9,-4.25,2001,3\n", {"vector_column": ["x", 1]}, [7, 9]),
        ("id,a,b\n7,[0 0],[1.5 2]\n9,[0 0],[3 -4.25]\n", {"vector_column": "b"}, [7, 9]),
        ("film,e\n7,[1.5 2]\n9,[3 -4.25]\n", {}, [7, 9]),
        ('a 1.5 2\n"b c" 3 -4.25\n', {"delimiter": " "}, ["a", "b c"]),
        ("id,e,note\n7,[1.5 2],ok\n9,[3 -4.25],no\n", {}, [7, 9]),
        ("id:x:y\n7:1.5:2\n9:3:-4.25\n", {"delimiter": ":"}, [7, 9]),
        ("Vectors\na,1.5,2\nb,3,-4.25\n", {"header": False}, ["a", "b"]),
    ],
    ids=brief_id,
)
def test_the_key_column_is_inferred(tmp_path, content, options, keys):
    assert load(tmp_path, content, **options).content[1:] == (keys, ROWS)


def keyed(keys):
    return "key,v\n" + "".join(f"{key},0.5\n" for key in keys)


def test_large_keys_are_exact(tmp_path):
    keys = [9007199254740992, 9007199254740993, 18446744073709551615]
    assert load(tmp_path, keyed(keys)).content[:2] == ("uint64", keys)
    assert error_message(tmp_path, keyed([*keys, ""])) == "line 5: the key is blank"


@pytest.mark.parametrize(
    ("written", "options", "key_type", "keys"),
    [
        ([-(2**63), 2**63 - 1, 0], {}, "int64", None),
        ([1, 2**63], {}, "uint64", None),
        (["1", str(2**64)], {}, "string", None),
        (["1", "007"], {}, "string", None),
        (["1", "-0"], {}, "string", None),
        (["1", "1.5", "NA", "word"], {}, "string", None),
        (["'007", "'=1", 'a"b', "x\ufeff"], {}, "string", None),
        (["  7", " 11"], {}, "int64", [7, 11]),
        (["1", "2"], {"live_key_type": "string"}, "string", None),
        ([1, 2], {"live_key_type": "uint64"}, "uint64", None),
        (["a", "b"], {"live_key_type": "int64"}, "string", None),
        (["1.0", "9.007E+15", " a"], {"key_type": "string"}, "string", None),
        (["007", "+8", "9.0", "-01"], {"key_type": "int64"}, "int64", [7, 8, 9, -1]),
    ],
)
def test_the_key_type_is_inferred(tmp_path, written, options, key_type, keys):
    with blocks_of(4):  # The first block alone must not decide the key type.
        assert load(tmp_path, keyed(written), **options).content[:2] == (key_type, keys or written)


@pytest.mark.parametrize("odd", ["Average", "mean", "6O"])
def test_a_few_words_among_integer_keys_are_ambiguous(tmp_path, odd):
    for keys, line in ([*range(150), odd], 152), ([odd, *range(150)], 2):
        with blocks_of(300):
            message = error_message(tmp_path, keyed(keys))
        assert message.startswith(f"line {line}: the key '{odd}'") and "key_type=" in message
        for option in "key_type", "live_key_type":
            assert load(tmp_path, keyed(keys), **{option: "string"}).keys == list(map(str, keys))


def test_many_words_far_down_make_the_keys_strings(tmp_path):
    found = load(tmp_path, keyed([*range(500), *(f"w{n}" for n in range(101))])).found
    assert found.key_type == "string" and "'w0' (line 502)" in found.details["keys"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (keyed([1, "2.0"]), {}, "line 3: the key '2.0' looks like an integer that was saved as"),
        (keyed([1, "9.007E+15"]), {"live_key_type": "string"}, "line 3: the key '9.007E+15'"),
        (keyed(["a", "9.007E+15"]), {}, "line 3: the key '9.007E+15' looks like digits that"),
        (keyed([1, "9.007E+15"]), {"key_type": "int64"}, "line 3: the key '9.007E+15' is not an"),
        (keyed(["9007199254740992.0"]), {"key_type": "int64"}, "line 2: the key '9007"),
        (keyed([1, -1]), {"key_type": "uint64"}, "line 3: the key '-1' is not an integer that"),
        (keyed([2**63, -1]), {}, "line 3: no integer type holds both"),
        (keyed([1, "Total"]), {}, "line 3: the last row looks like totals"),
        (keyed([1, "NULL"]), {}, "line 3: the key 'NULL' looks like a missing one"),
        (keyed(["a", "b "]), {}, "line 3: the key 'b ' starts or ends with a space"),
        ("7,0.5\n9,1.5\n", {}, "line 1: column 0 has whole numbers, which may be keys or values"),
        ("7.0,0.5\n9.0,1.5\n", {}, "pass key_column=0, or key_column=False"),
        ("0.5,7\n1.5,9\n", {}, "pass key_column=1, or key_column=False"),
        ("film,v0,v1\n7,1,2\n", {}, "pass key_column='film'"),
        ("V1,V2\n7,0.5\n9,1.5\n", {}, "pass key_column='V1'"),
        ("id,title,v\n7,Up,0.5\n", {}, "column 'title' does not look like values"),
        ("id,year,x\n" + "7,1999,0.5\n" * 5, {}, "column 'year' does not look like values"),
        ("userId,a,b,timestamp\n7,0.5,1.5,1700000000\n", {}, "'timestamp' does not look like"),
        ("id,x,\n7,1,2\n9,3,5\n", {"header": True}, "line 1: it has 2 cells, but line 2 has 3"),
        ("x,y\n0.5,1,2\n1.5,3,4\n", {}, "line 1: it has 2 cells, but line 2 has 3"),
        ("a\nb,0.5\n", {}, "if it names all columns but the first, pass header=True"),
        ("a,0,1\nb,0.5,1.5,2\nc,0.5,1.5,2\n", {}, "line 1: it has 3 cells, but line 2 has 4"),
        ('id,e\n7,"tensor([0.1235, 0.5000])"\n', {}, "is a printed array"),
        ('id,e\n7,"array([0.5, 1. ], dtype=float32)"\n', {}, "is a printed array"),
        (keyed(["1e+06"]), {"key_type": "int64"}, "line 2: the key '1e+06' is not an"),
        (keyed(["1.25e+01"]), {"key_type": "int64"}, "line 2: the key '1.25e+01' is not an"),
        (keyed(["1.0000000000000000001"]), {"key_type": "int64"}, "line 2: the key '1.0000"),
        ("id;x\n1.000;0,5\n", {"key_type": "int64"}, "line 2: the key '1.000' is not an"),
        ("id,year,v0,v1\n7,1999,1,2\n", {}, "column 'year' may or may not belong"),
        ("id,v0,v1,v3\n7,1,2,3\n", {}, "column 'v1' is followed by column 'v3'"),
        ("id,v0,v1\n", {}, "it has no rows of numbers"),
        ("a 1,5 2,5\nb 1,5 2,5\n", {}, "for decimal commas pass decimal=','"),
        ("id,a,b\n7,[1 2],[3 4]\n", {}, "have vectors; pass vector_column="),
        ("0,1\n0.5,1.5\n", {}, "line 1: '0 1' may be a header or a row; pass header="),
        ("id,10,20\n7,0.5,1.5\n", {}, "may be a header or a row"),
        ("a,0.5,x\nb,0.5,1.5\n", {}, "may be a header or a row"),
        ("a,NA,NA\nb,0.5,1.5\n", {}, "line 1: 'NA' is not a number"),
        ("a\nb,0.5,1.5\n", {}, "line 1: it has 1 cells, but line 2 has 3; to skip it as a title"),
        ("a,1\nb,0.5,1.5\nc,1,2\n", {}, "line 1: it has 2 cells"),
        ("k,x,y\na,oops,oops\nb,0.5,1.5\nc,0.5,1.5\n", {}, "line 2: 'oops' is not a number"),
        ("key,x,y\na,1,2\nb,3\nc,4,5\n", {}, "line 3: a cell is blank or missing"),
        ("key,x,y\na,1,2\nb,3,4,5\nc,4,5\n", {}, "line 3: too many cells"),
        ("key,x,y\na,1,2\nb,,4\n", {}, "line 3: a value is blank"),
        ("x,y\n0.5,1.5\n,\n1.5,2\n", {}, "line 3: every value is blank"),
        ("0.5,1.5\n0.x,2\n1.5,3\n", {}, "line 2: '0.x' is not a number"),
        ("key;x\na;1,234\n", {}, "may mark thousands; if not, pass decimal=','"),
        ("key;x\na;1,5\nb;2,5\nc;1.234\n", {}, "line 4: '1.234' has a point"),
        ('key,x\na,1\n"b,2\nc,3\n', {}, "line 3: a quote is never closed"),
        ('key,x\na,1\n"b"c,2\n', {}, "line 3: a quoted cell has text after its closing quote"),
        ('k\tx\ty\n"\t3\t4\nb\t5\t6\n5"\t7\t8\n', {}, "line 2: a quoted key seems to run over"),
        ("id,e\n1,[1 2]\n2,[3]\n3,[4 5]\n", {}, "line 3: the vector has 1 values, not 2"),
        ("id,e\n1,[1 2]\n2,[4 5]\n3,[3 4", {}, "line 4: the vector '[3 4' is blank or cut short"),
        ("id,e\n1,[1 ... 2]\n", {}, "line 2: '...' is not a number"),
        ("id,x\n1,2\n", {"key_column": "ID"}, "'ID' is not one of the columns, ['id', 'x']"),
        ("id,x\n1,2\n", {"key_column": True}, "is not one of the columns"),
        ("id,x\n1,2\n", {"key_column": 1, "vector_column": "x"}, "is both"),
        ("id,x\n1,2\n", {"dim": 2}, "line 2: its dim is 1, not dim=2"),
        ("0.5,1\n", {"key_type": "int64"}, "it has no keys for key_type="),
    ],
    ids=brief_id,
)
def test_bad_files_get_specific_errors(tmp_path, content, options, message):
    assert message in error_message(tmp_path, content, **options)


def test_a_few_rows_typed_under_letters_may_have_a_dimension_of_integers(tmp_path):
    assert load(tmp_path, "id,x,y\n7,0.5,1\n9,1.5,2\n").rows.tolist() == [[0.5, 1], [1.5, 2]]


def test_details_report_what_was_inferred(tmp_path):
    found = load(tmp_path, "Films\n;id;v0;v1\n0;7;1,5;2\n".encode("utf-16")).found
    assert found.format == "csv"
    assert found.details == {
        "encoding": "utf-16-le",
        "delimiter": "';'",
        "decimal": "','",
        "header": "line 2",
        "key column": "column 'id'",
        "values": "column 'v0' to column 'v1'",
        "skipped": "line 1",
        "unused": "column 0",
    }
