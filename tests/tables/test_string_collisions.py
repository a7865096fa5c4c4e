"""These tests check that strings with equal XXH3 hashes are as separate as any other keys."""

import numpy as np
import pytest
import xxhash

import hotrows_server
from hotrows import SGD, Adagrad, Delete, KeyNotFound, Lookup, Normal, Pool, Put
from hotrows_server._cli.reshard.copying import reshard
from support import contents, same_bits

FIRST, SECOND = "user49688", "r0VQkTEx"


def words(db, **settings):
    assert xxhash.xxh3_64_digest(FIRST.encode()) == xxhash.xxh3_64_digest(SECOND.encode())
    return db.create_table("words", dim=2, key_type="string", **settings)


def test_a_string_does_not_read_the_row_of_one_with_its_hash(db):
    table = words(db)
    table.put([FIRST], [[1, 2]])
    result = table.lookup([SECOND, FIRST])
    assert (result.rows.tolist(), result.found.tolist()) == ([[0, 0], [1, 2]], [False, True])
    assert table.pool([[SECOND, FIRST]], padding_id=SECOND).rows.tolist() == [[1, 2]]
    assert table.search([1, 1], exclude=[SECOND]).keys[0, 0] == FIRST
    with pytest.raises(KeyNotFound, match=SECOND):
        table[SECOND]
    table.delete([SECOND])
    assert contents(table) == {FIRST: [1, 2]}


@pytest.mark.parametrize("placement", ["device", "host"])
def test_strings_with_one_hash_have_a_row_each(db, placement):
    table = words(db, optimizer=SGD(lr=1), placement=placement)
    table.put([FIRST, SECOND], [[1, 2], [3, 4]])
    table.update([SECOND, FIRST, SECOND], [[1, 1], [-8, -8], [1, 0]])
    assert contents(table) == {FIRST: [9, 10], SECOND: [1, 3]}
    assert table.search([1, 1], k=2).keys.tolist() == [[FIRST, SECOND]]
    assert table.search([1, 1], k=1, exclude=[FIRST]).keys.tolist() == [[SECOND]]
    db.write([Pool("words", [[FIRST, SECOND]], padding_id=FIRST).backward([[1, 1]])])
    table.delete([FIRST])
    assert contents(table) == {SECOND: [0, 2]}
    table.put([FIRST], [[5, 5]])
    assert table[[FIRST, SECOND]].tolist() == [[5, 5], [0, 2]]


def test_rows_still_start_and_round_by_the_hash(db):
    settings = {"dim": 8, "dtype": "float16", "init": Normal(1, seed=3), "optimizer": Adagrad()}
    strings = db.create_table("strings", key_type="string", **settings)
    numbers = db.create_table("numbers", **settings)
    key, gradients = xxhash.xxh3_64_intdigest(FIRST.encode()), np.full((2, 8), 0.3)
    for _ in range(3):
        strings.update([FIRST, SECOND], gradients)
        numbers.update([key], gradients[:1])
    assert same_bits(strings[[FIRST, SECOND]], numbers[[key, key]])


def test_they_stay_apart_on_disk_in_files_and_through_a_reshard(tmp_path, device):
    expected = {FIRST: [0, 1], SECOND: [2, 3]}
    with hotrows_server.open(tmp_path / "data", device=device) as db:
        table = words(db, optimizer=Adagrad(lr=1))
        table.put([FIRST, SECOND], [[1, 2], [3, 4]])
        table.update([FIRST, SECOND], np.ones((2, 2)))
        for state in (False, True):
            table.export(path := tmp_path / "words.safetensors", state=state)
            assert contents(db.load(f"copy-{state}", path)) == expected
    parts = [str(tmp_path / name) for name in "ab"]
    reshard([str(tmp_path / "data")], parts, None, print)
    reshard(parts, [str(tmp_path / "joined")], None, print)
    for name in ("data", "joined"):
        with hotrows_server.open(tmp_path / name, device=device) as db:
            assert contents(db.table("words")) == expected


def test_shards_keep_them_apart(split):
    table = words(split)
    table.put([FIRST, SECOND], [[1, 2], [3, 4]])
    assert table[[SECOND, FIRST]].tolist() == [[3, 4], [1, 2]]


def test_a_read_finds_the_strings_of_its_own_version(local, threads):
    """Its strings are looked up before it runs, and writes come in between."""
    table = local.create_table("words", dim=1, key_type="string")
    names = [f"name {number}" for number in range(2000)]

    def write():  # Version 2n + 1 has one half of the names, and version 2n has none.
        for turn in range(150):
            half = names[turn % 2 :: 2]
            local.write([Put("words", half, np.arange(turn % 2, 2000, 2)[:, None])])
            local.write([Delete("words", half)])

    writer, versions = threads.submit(write), set()
    while not writer.done():
        (result,) = local.read([Lookup("words", names, missing="skip")])
        turn, filled = divmod(result.version, 2)
        present = (np.arange(2000) % 2 == turn % 2) & bool(filled)
        assert np.array_equal(result.found, present)
        assert np.array_equal(result.rows[:, 0], np.arange(2000) * present)
        versions.add(result.version)
    writer.result()
    assert len(versions) > 10 and len(table) == 0


def test_a_rejected_write_leaves_no_strings_behind(local):
    table = local.create_table("words", dim=1, key_type="string")
    strict = local.create_table("strict", dim=1)
    ones = np.ones((5000, 1))
    sizes = []
    for turn in range(8):
        put = Put("words", [f"{turn} {number:0100}" for number in range(5000)], ones)
        with pytest.raises(KeyNotFound):
            local.write([put, Lookup("strict", [1], missing="error").backward([[1]])])
        sizes.append(table.info().host_bytes)
    assert len(table) == len(strict) == 0 and sizes[-1] == sizes[1]
