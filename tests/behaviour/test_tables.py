"""These tests check creating and dropping tables, their limits, and their initial rows."""

import hashlib

import numpy as np
import pytest

import hotrows
from hotrows import SGD, Adagrad, Conflict, InvalidRequest, Lookup, Normal, NotFound, Put, Uniform
from support import T, make, rows_of, same_bits


@pytest.mark.only("dense")
def test_create_describe_list_and_drop(db):
    init, optimizer = Uniform(-1, 2, seed=2**64 - 1), Adagrad(0.5, eps=0, lr_decay=0.25)
    table = db.create_table(
        "b", dim=3, num_rows=5, dtype=np.float16, init=init, optimizer=optimizer
    )
    db.create_table("A.1-x_", dim=1, num_rows=1)
    table.update([0], [[1, 1, 1]])
    assert db.tables() == ["A.1-x_", "b"]
    assert db.table("b").info() == hotrows.TableInfo(
        name="b",
        dim=3,
        num_rows=5,
        key_type="int64",
        dtype="float16",
        placement="device",
        cache_bytes=0,
        init=init,
        optimizer=optimizer,
        size=5,
        steps=1,
        row_bytes=30,
        state_bytes=60,
        index_bytes=0,
        device_bytes=90,
        host_bytes=0,
    )
    defaults = db.table("A.1-x_").info()
    assert (defaults.dtype, defaults.init, defaults.optimizer) == (
        "float32",
        hotrows.Zeros(),
        SGD(0.01),
    )
    db.drop_table("b")
    for call in (
        table.info,
        table.to_numpy,
        lambda: table[0],
        lambda: db.table("b"),
        lambda: db.drop_table("b"),
    ):
        with pytest.raises(NotFound, match="no table 'b'"):
            call()
    make(db, name="b")
    assert rows_of(table) == T  # A handle refers to its table by name.


def test_exist_ok_needs_the_same_settings(db):
    make(db)
    with pytest.raises(Conflict, match="already exists"):
        db.create_table("T", dim=2, num_rows=4)
    with pytest.raises(Conflict, match="its dim is 2, not 3;.* its optimizer is SGD"):
        db.create_table("T", dim=3, num_rows=4, optimizer=SGD(1), exist_ok=True)
    assert rows_of(db.create_table("T", dim=2, num_rows=4, optimizer=SGD(), exist_ok=True)) == T


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 0}, "dim must be an integer from 1 to 16,384"),
        ({"dim": 16_385}, "16,384"),
        ({"dim": 2.0}, "dim must be an integer"),
        ({"num_rows": 0}, "num_rows must be"),
        ({"key_type": "string"}, "for a keyed table; leave num_rows out"),
        ({"key_type": "int32", "num_rows": None}, "key_type must be one of"),
        ({"placement": "disk"}, "placement must be one of"),
        ({"cache_bytes": 1000}, "cache_bytes is for a table with placement='host'"),
        ({"cache_bytes": -1, "placement": "host"}, "cache_bytes must be an integer"),
        ({"init": Normal(1e38), "dtype": "int8"}, "out of range for int8"),
        ({"init": Normal(11_400), "dtype": "float16"}, "out of range for float16"),
        ({"init": Normal(1e38)}, "out of range for"),
        ({"dtype": "float64"}, "dtype must be"),
        ({"dtype": None}, "dtype must be"),
        ({"init": "normal"}, "init must be one of"),
        ({"optimizer": Adagrad}, "optimizer must be one of"),
        ({"init": Uniform(0, 1e6), "dtype": "float16"}, "out of range for float16"),
    ],
    ids=str,
)
def test_bad_settings_are_rejected(db, settings, message):
    with pytest.raises(InvalidRequest, match=message):
        db.create_table("t", **{"dim": 2, "num_rows": 2} | settings)
    assert db.tables() == []


def test_a_load_rejects_an_init_that_would_overflow(local):
    with pytest.raises(InvalidRequest, match="out of range for float16"):
        local.load("t", [[1]], keys=[1], dtype="float16", init=Normal(11_400))
    table = local.load("t", [[1]], keys=[1], dtype="float16", init=Normal(11_300))
    assert 40_000 < abs(table.lookup(range(100_000)).rows).max() < 65_504


@pytest.mark.parametrize(
    "name",
    ["", "a b", "a/b", "é", "\ud800", 'a"\n', "x" * 129, "x" * 20_000],
    ids=lambda n: ascii(n[:9]),
)
def test_a_bad_name_gets_a_short_message(db, name):
    for call in (
        lambda: db.create_table(name, dim=1, num_rows=1),
        lambda: db.table(name),
        lambda: db.drop_table(name),
        lambda: db.read([Lookup(name, [0])]),
    ):
        with pytest.raises(InvalidRequest, match="bad table name.*1 to 128 characters") as caught:
            call()
        assert len(str(caught.value)) < 300
        assert str(caught.value).isprintable()


def test_many_bad_ids_get_a_short_message(db):
    with pytest.raises((InvalidRequest, KeyError), match="4'? at position 0") as caught:
        make(db)[np.arange(4, 50_004)]
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("num_rows", [10**9, 2**50, 2**63 - 1])
@pytest.mark.only("dense", "host")
def test_a_table_that_does_not_fit(db, num_rows):
    table = make(db)
    with pytest.raises(hotrows.OutOfMemory, match="'huge' does not fit.*free of.*fewer rows"):
        db.create_table("huge", dim=16_384, num_rows=num_rows)
    assert db.tables() == ["T"]
    assert rows_of(table) == T


def test_requests_past_a_limit(db):
    table = db.create_table("wide", dim=16_384, num_rows=1)
    ids = np.zeros(4200, int)
    with pytest.raises(InvalidRequest, match="reply takes 262.5 MiB, over the limit of 256 MiB"):
        table[ids]
    with pytest.raises(InvalidRequest, match="request takes 262.. MiB, over the limit of 256 MiB"):
        table.put(ids, np.ones((4200, 16_384), "f4"))
    with pytest.raises(InvalidRequest, match="limit of 256 MiB"):
        table.pool(np.zeros((2**29, 0), int))
    with pytest.raises(InvalidRequest, match="limit of 1024 ops"):
        db.write([Put("wide", [], [])] * 1025)
    assert len(db.read([Lookup("wide", [])] * 1024)) == 1024
    assert not table[0].any()


@pytest.mark.heavy
@pytest.mark.only("dense", "keyed", "host", "keyed_host")
def test_to_numpy_is_past_the_message_limit(db):
    table = db.create_table("t", dim=1000, num_rows=70_001, init=Uniform(-1, 1))
    keys, rows = table.to_numpy()
    assert rows.nbytes > 256 << 20
    assert same_bits(keys, np.arange(70_001))
    assert same_bits(rows[::70], table[keys[::70]])


@pytest.mark.floats
def test_initial_rows_depend_on_init_key_and_column_alone(db):
    def rows(name, dim=5, num_rows=9, dtype="float32", seed=7):
        init = Normal(0.5, seed)
        return db.create_table(name, dim=dim, num_rows=num_rows, dtype=dtype, init=init).to_numpy()[
            1
        ]

    first = rows("a")
    assert same_bits(rows("b", dim=64, num_rows=1000)[:9, :5], first)
    assert same_bits(rows("c", dtype="float16"), first.astype("f2").astype("f4"))
    assert not (rows("d", seed=8) == first).any()
    seed = int.from_bytes(hashlib.sha256(b"e").digest()[:8], "little")
    assert same_bits(rows("e", seed=None), rows("f", seed=seed))


def random_bits(seed, rows, dim):
    """Return the random bits of the initial rows, as docs/numerics.md defines them."""

    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        return x ^ x >> 31

    golden = np.uint64([0x9E3779B97F4A7C15])
    state = mix(mix(seed + golden) + np.arange(rows, dtype="u8") * golden)
    return mix(state[:, None] + np.arange(1, dim + 1, dtype="u8") * golden)


@pytest.mark.only("dense", "keyed", "host", "keyed_host")
def test_initial_rows_are_the_documented_function(db):
    bits = random_bits(3, 2000, 100)
    normal = db.create_table("n", dim=100, num_rows=2000, init=Normal(2, 3)).to_numpy()[1]
    uniform = db.create_table("u", dim=100, num_rows=2000, init=Uniform(-1, 3, 3)).to_numpy()[1]
    assert same_bits(uniform, (-1 + 4 * (bits >> 40) / 2**24).astype("f4"))
    radius = np.sqrt(-2 * np.log(((bits >> 40) + 1) / 2**24))
    angle = np.pi * (((bits & 0xFFFFFF) + 0.5) / 2**24 - 0.5)
    np.testing.assert_allclose(normal, 2 * radius * np.sin(angle), rtol=1e-6, atol=1e-7)
    assert (normal.mean(), normal.std()) == pytest.approx((0, 2), abs=0.02)
    # These bits are part of the format, and the same on every backend.
    assert hashlib.sha256(normal.tobytes()).hexdigest()[:16] == "47eb52ab9e7b406d"
