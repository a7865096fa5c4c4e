"""These tests check that shards give the same results and errors as one server."""

import numpy as np
import pytest
from shard_support import everything, keys_for

import hotrows
from hotrows import Adagrad, Adam, Delete, Lookup, Normal, Pool, Put, RowwiseAdagrad, Update
from support import connect, make, same_bits

KINDS = ["dense", "int64", "uint64", "string"]
rng = np.random.default_rng(0)


def on_both(split, local, work):
    return work(split), work(local)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(Adam(), "float32"), (RowwiseAdagrad(), "bfloat16")]
)
def test_training_gives_the_same_bits(split, local, kind, optimizer, dtype, tmp_path):
    options, keys = keys_for(kind, 60)

    def train(db):
        draw = np.random.default_rng(2)
        db.create_table("t", dim=8, dtype=dtype, init=Normal(1), optimizer=optimizer, **options)
        for step in range(12):
            bags = keys[draw.integers(60, size=(5, 1 + step % 4))]
            grads, padding = draw.normal(size=(5, 8)), keys.tolist()[step]
            pools = [
                Pool("t", bags, mode="mean", padding_id=padding),
                Pool("t", bags, weights=draw.normal(size=bags.shape)),
                Pool("t", bags, mode="mean", missing="skip"),
            ]
            db.write([pools[step % 3].backward(grads)])
            db.write([Update("t", keys[step : step + 1], grads[:1])])  # Of one shard alone.
        return everything(db, tmp_path)

    ours, theirs = on_both(split, local, train)
    assert ours == theirs


@pytest.mark.parametrize("kind", KINDS)
def test_a_load_and_an_export_of_many_messages_match_one_server(split, local, kind, tmp_path):
    keys = keys_for(kind, 20_000)[1]
    keys = np.array(list(dict.fromkeys(keys.tolist())), keys.dtype)
    rows = rng.normal(size=(len(keys), 200)).astype("f4")

    def load(db):
        table = db.load("t", rows, keys=None if kind == "dense" else keys, optimizer=Adagrad())
        assert same_bits(table[keys], rows)
        table.update(keys[:1], np.ones((1, 200)))
        table.export(tmp_path / "t.safetensors", state=True)
        db.load("again", tmp_path / "t.safetensors").update(keys[:9], np.ones((9, 200)))
        return everything(db, tmp_path)

    ours, theirs = on_both(split, local, load)
    assert ours == theirs


def test_empty_tables_export(split, local, tmp_path):
    def export(db):
        for kind in KINDS[1:]:
            db.create_table(kind, dim=2, key_type=kind)
        return everything(db, tmp_path)

    ours, theirs = on_both(split, local, export)
    assert ours == theirs


@pytest.mark.parametrize("way", ["lane", "aio"])
@pytest.mark.parametrize("kind", KINDS)
def test_search_gives_the_same_hits(shards, local, kind, way):
    options, keys = keys_for(kind, 200)
    rows = rng.integers(-2, 3, (200, 4))  # So that many tie.
    searches = [
        (rows[:7], {"k": 20}),
        (rows[0], {"k": 300, "metric": "l2", "exclude": keys[:5]}),
        (Lookup("t", keys[:3]), {"metric": "cosine", "exclude": [keys[:1], [], keys[1:90]]}),
        (Lookup("t", keys.tolist()[0]), {}),
        (Pool("other", [[0, 1], [2]]), {"k": 3}),
        (np.zeros((0, 4)), {}),
    ]
    split = connect(way, shards.address)
    for db in (split, local):
        db.create_table("t", dim=4, **options).put(keys, rows)
        make(db, rows[:3], "other")
    for queries, how in searches:
        ours, theirs = (db.table("t").search(queries, **how) for db in (split, local))
        assert ours.keys.dtype == theirs.keys.dtype and ours.keys.tolist() == theirs.keys.tolist()
        assert same_bits(ours.scores, theirs.scores) and same_bits(ours.counts, theirs.counts)
        assert len(ours.version) == 3
    split.close()


def bad_rows(position):
    rows = np.ones((9, 2), "f4")
    rows[position:, 1] = np.inf
    return rows


MISTAKES = {
    "absent keys": lambda db: db.table("k")[[1, 2, 7, 8, 9, 10, 11]],
    "absent in a second op": lambda db: db.read(
        [Lookup("T", [0]), Pool("k", [[1, 5], [6, 7]], missing="error")]
    ),
    "absent in a backward": lambda db: db.write(
        [Put("T", [1], [[0, 0]]), Lookup("k", [1, 2, 9], missing="error").backward(np.ones((3, 2)))]
    ),
    "beyond": lambda db: db.table("T").lookup([0, 1, 2, 3, 5, 4]),
    "beyond in a put": lambda db: db.table("T").put([0, 1, -1], np.zeros((3, 2))),
    "a NaN": lambda db: db.table("k").put(np.arange(9), bad_rows(7)),
    "too large for float16": lambda db: db.table("h").put([0, 1], [[0, 0], [1e6, 0]]),
    "strings": lambda db: db.write([Delete("k", [1]), Put("T", ["a"], [[1, 1]])]),
    "lengths": lambda db: db.table("T").pool([0, 1], lengths=[3, -1]),
    "weights for a mean": lambda db: db.write(
        [Pool("T", [[0]], mode="mean", weights=[[1]]).backward([[1, 1]])]
    ),
    "two kinds": lambda db: db.write([Put("k", [1], [[0, 0]]), Delete("k", [2])]),
    "no table": lambda db: db.write([Put("T", [0], [[0, 0]]), Put("none", [0], [[0, 0]])]),
    "a taken name": lambda db: db.create_table("T", dim=2),
    "other settings": lambda db: db.create_table("T", dim=3, exist_ok=True),
    "a drop of nothing": lambda db: db.drop_table("none"),
    "a query's dim": lambda db: db.table("T").search([1, 2, 3]),
    "a loaded NaN": lambda db: db.load("new", bad_rows(5)),
    "a loaded NaN with keys": lambda db: db.load("new", bad_rows(4), keys=np.arange(9) * 7),
    "loaded duplicates": lambda db: db.load("new", np.ones((4, 2)), keys=[5, 6, 7, 6]),
    "a load over a table": lambda db: db.load("T", np.ones((4, 2))),
    "no such release": lambda db: db.rollback("none"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors_are_the_same_and_change_nothing(split, local, mistake, tmp_path):
    def attempt(db):
        make(db)
        make(db, name="h", dtype="float16")
        db.create_table("k", dim=2).put([1, 2], [[1, 1], [2, 2]])
        before = everything(db, tmp_path), db.table("T").lookup([]).version
        with pytest.raises(hotrows.Error) as caught:
            MISTAKES[mistake](db)
        assert (everything(db, tmp_path), db.table("T").lookup([]).version) == before
        return type(caught.value), str(caught.value)

    ours, theirs = on_both(split, local, attempt)
    assert ours == theirs or (mistake == "no such release" and ours[0] is theirs[0])


def test_a_write_id_applies_once_from_any_client(shards, split):
    table, ops = make(split, optimizer=hotrows.SGD(lr=1)), [Update("T", [0, 1], np.ones((2, 2)))]
    name = rng.bytes(8).hex()
    version = split.write(ops, write_id=name)
    with hotrows.connect(shards.address) as other:
        assert other.write(ops, write_id=name) == version
        with pytest.raises(hotrows.Conflict, match="write_id belongs to an earlier write"):
            other.write([Update("T", [0], [[1, 1]])], write_id=name)
    assert table[[0, 1]].tolist() == [[0, 1], [2, 3]]


def test_a_repeat_is_answered_though_its_keys_have_gone(split, local):
    step = [Lookup("T", [1, 2, 3], missing="error").backward(np.ones((3, 1)))]
    for db in split, local:
        table, name = db.create_table("T", dim=1), rng.bytes(8).hex()
        table.put([1, 2, 3], np.ones((3, 1)))
        version = db.write(step, write_id=name)
        table.delete([2])
        assert db.write(step, write_id=name) == version


def test_a_conflict_names_the_table_that_was_made_again(split):
    ops, name = [Put(each, [0], [[1]]) for each in "AAB"], rng.bytes(8).hex()
    for each in "AB":
        split.create_table(each, dim=1)
    version = split.write(ops, write_id=name)
    split.drop_table("B")
    split.create_table("B", dim=1)
    with pytest.raises(hotrows.Conflict) as caught:
        split.write(ops, write_id=name)
    assert (caught.value.table, caught.value.op, caught.value.version) == ("B", 2, version)


def test_a_client_follows_a_table_that_changes_kind(shards, split):
    table = make(split)
    assert table[3].tolist() == [7, 8]
    with hotrows.connect(shards.address) as other:
        other.drop_table("T")
        other.create_table("T", dim=3).put([3], [[1, 2, 3]])
        assert table[3].tolist() == [1, 2, 3]
        other.load("T", np.ones((9, 1)), num_rows=9, replace=True)
    table.put([8], [[5]])
    assert table[[7, 8]].tolist() == [[1], [5]]


def test_clients_that_race_to_create_a_table_get_one(shards, threads):
    def create(key):
        with hotrows.connect(shards.address, timeout=60) as db:
            db.create_table("t", dim=1, exist_ok=True).put([key], [[key]])
            return db.table("t")[key].tolist()

    assert list(threads.map(create, range(6))) == [[key] for key in range(6)]
