"""These tests check tables whose keys are strings."""

import numpy as np
import pytest
import xxhash

from hotrows import SGD, InvalidRequest, KeyNotFound, Pool, Uniform
from support import contents, same_bits

ODD_KEYS = ["", " ", "a", "a\0", "A", "ice cap", "a\nb", "é", "e\u0301", "🙂", "1", "x" * 1024]


def test_keys_come_back_as_they_were_given(db):
    table = db.create_table("t", dim=1, key_type="string")
    table.put(ODD_KEYS, np.arange(len(ODD_KEYS))[:, None])
    assert list(contents(table).items()) == sorted((key, [i]) for i, key in enumerate(ODD_KEYS))
    table.delete([*ODD_KEYS[1:], "absent"])
    assert contents(table) == {"": [0]}


def test_strings_in_any_container(db):
    table = db.create_table("t", dim=1, key_type="string", optimizer=SGD(1))
    table.put(["a", "bc"], [[1], [2]])
    for ids in (("bc", "a"), np.array(["bc", "a"]), np.array(["bc", "a"], object)):
        assert table[ids].tolist() == [[2], [1]]
    assert table["bc"].tolist() == [2]
    assert table.lookup([["a"], ["?"]]).found.tolist() == [[True], [False]]
    bags = Pool("t", [[], ["a", "<pad>", "bc"], ["new"]], mode="mean", padding_id="<pad>")
    assert db.read([bags])[0].rows.tolist() == [[0], [1.5], [0]]
    db.write([bags.backward([[9], [2], [3]])])
    table.update("a", [5])
    assert contents(table) == {"a": [-5], "bc": [1], "new": [-3]}


def test_a_large_table_comes_back_sorted(db):
    table = db.create_table("t", dim=1, key_type="string")
    keys = ["aé🙂\uffff"[n % 4] + str(n) for n in range(7000)]
    table.put(keys, np.arange(7000)[:, None])
    assert list(contents(table).items()) == sorted((key, [n]) for n, key in enumerate(keys))


def test_a_string_has_the_initial_row_of_its_xxh3_hash(db):
    init = Uniform(0, 1, seed=1)
    words = db.create_table("words", dim=4, key_type="string", init=init)
    numbers = db.create_table("numbers", dim=4, init=init)
    rng = np.random.default_rng(0)
    keys = ["".join(map(chr, rng.integers(128, size=size))) for size in range(1025)] + ODD_KEYS
    hashes = [xxhash.xxh3_64_intdigest(key.encode()) for key in keys]
    assert same_bits(words.lookup(keys).rows, numbers.lookup(hashes).rows)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "é" * 513], "position 1.*1,026 bytes, over the limit of 1,024"),
        (["a", "\ud800"], "position 1.*not valid Unicode"),
        (["a", 1], "all strings or all integers, but the key at position 1 is 1"),
        (["a", None], "position 1 is None"),
        ([1, 2], "ids must be strings, not numbers"),
        ([b"a", b"b"], "or str, in a table of string keys.*position 0 is b'a'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_keys_are_named(db, ids, message):
    table = db.create_table("t", dim=1, key_type="string")
    for call in (table.lookup, table.delete, lambda ids: table.put(ids, [[1], [1]])):
        with pytest.raises(InvalidRequest, match=message):
            call(ids)
    assert contents(table) == {}


def test_padding_is_of_the_tables_key_type(db):
    words = db.create_table("w", dim=1, key_type="string")
    with pytest.raises(InvalidRequest, match="padding id must be a string"):
        words.pool([["a"]], padding_id=0)
    with pytest.raises(InvalidRequest, match="padding id must be an integer"):
        db.create_table("n", dim=1).pool([[1]], padding_id="a")


def test_an_absent_key_is_quoted(db):
    with pytest.raises(KeyNotFound, match=r"key 'a\\x0ab' at position 0 is absent"):
        db.create_table("t", dim=1, key_type="string")["a\nb"]
