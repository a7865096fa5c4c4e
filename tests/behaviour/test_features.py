"""These tests check `Features`, which reads and trains many tables as one op."""

import numpy as np
import pytest

from hotrows import (
    SGD,
    Adam,
    Conflict,
    Features,
    InvalidRequest,
    KeyNotFound,
    Lookup,
    Normal,
    NotFound,
    Pool,
)
from support import T, make, rows_of, same_bits

U = [[10, 20], [30, 40], [50, 60]]
NAMES = ["a", "b", "a", "c"]


def two_tables(db, **settings):
    return make(db, **settings), make(db, U, "U", **settings)


def random_bags(rng, batch, with_lengths, weighted):
    """Return ids from -1 to 11, and their lengths and weights, as `Features` takes them."""
    lengths = rng.integers(0, 5, (len(NAMES), batch)) if with_lengths else None
    ids = rng.integers(-1, 12, lengths.sum() if with_lengths else (len(NAMES), batch))
    return {"ids": ids, "lengths": lengths, "weights": rng.random(ids.shape) if weighted else None}


def as_pools(names, ids, lengths, weights, **options):
    lengths = np.ones_like(ids) if lengths is None else lengths
    ends = lengths.sum(1).cumsum()[:-1]
    weights = [None] * len(names) if weights is None else np.split(weights.ravel(), ends)
    return [
        Pool(name, ids, lengths=lengths, weights=weights, **options)
        for name, ids, lengths, weights in zip(
            names, np.split(ids.ravel(), ends), lengths, weights, strict=True
        )
    ]


FORMS = [
    (with_lengths, weighted, mode)
    for with_lengths in (False, True)
    for weighted, mode in [(False, "sum"), (True, "sum"), (False, "mean"), (False, "max")]
]


@pytest.mark.floats
def test_rows_are_ordered_by_sample_and_then_by_table(db):
    two_tables(db)
    one_each = Features(["T", "U", "T"], [[0, 1], [2, 0], [3, 3]])
    bags = Features(("T", "U"), [0, 1, 3, 2], [[2, 1], [0, 1]], mode="mean")
    first, between, second = db.read([one_each, Lookup("U", [1]), bags])
    assert first.rows.tolist() == [[[1, 2], [50, 60], [7, 8]], [[3, 4], [10, 20], [7, 8]]]
    assert between.rows.tolist() == [[30, 40]]
    assert second.rows.tolist() == [[[2, 3], [0, 0]], [[7, 8], [50, 60]]]
    assert (first.found.tolist(), second.found.tolist()) == ([[True] * 2] * 3, [True] * 4)
    assert first.version == second.version


@pytest.mark.parametrize(("dim", "batch"), [(3, 1), (8, 700), (6, 0)])
def test_the_result_is_a_stack_of_pools(db, dim, batch):
    rng = np.random.default_rng(dim)
    for name, dtype in zip("abc", ["float32", "float16", "bfloat16"], strict=True):
        db.create_table(name, dim=dim, num_rows=10, dtype=dtype, init=Normal(1, ord(name)))
    for with_lengths, weighted, mode in FORMS:
        bags = random_bags(rng, batch, with_lengths, weighted)
        for padding_id in (None, 3):
            options = {"mode": mode, "missing": "skip", "padding_id": padding_id}
            pools = db.read(as_pools(NAMES, **bags, **options))
            rows = np.stack([each.rows for each in pools], 1)
            found = np.concatenate([each.found for each in pools]).reshape(bags["ids"].shape)
            for dtype in ("float32", "float16", "bfloat16"):
                (result,) = db.read([Features(NAMES, **bags, **options, dtype=dtype)])
                assert same_bits(result.rows + 0, rows.astype(dtype) + 0)  # Adding turns -0 to 0.
                assert same_bits(result.found, found)


@pytest.mark.floats
@pytest.mark.parametrize(("dim", "batch"), [(3, 2), (8, 700)])
def test_the_backward_pass_is_that_of_the_pools(db, dim, batch):
    rng = np.random.default_rng(dim)
    settings = {"dim": dim, "num_rows": 10, "init": Normal(1, 0), "optimizer": Adam(lr=0.1)}
    tables = {name: db.create_table(name, **settings) for name in "abcABC"}
    steps = 0
    for with_lengths, weighted, mode in FORMS:
        if mode == "max":
            continue
        bags = random_bags(rng, batch, with_lengths, weighted)
        options = {"mode": mode, "missing": "skip", "padding_id": 3}
        grads = rng.normal(size=(batch, len(NAMES), dim)).astype(np.float32)
        pools = as_pools([name.upper() for name in NAMES], **bags, **options)
        db.write([Features(NAMES, **bags, **options).backward(grads, lr=0.2)])
        db.write([pool.backward(grads[:, at], lr=0.2) for at, pool in enumerate(pools)])
        steps += 1
    for name in "abc":
        assert same_bits(tables[name].to_numpy()[1], tables[name.upper()].to_numpy()[1])
        assert tables[name].info().steps == steps


@pytest.mark.floats
def test_a_named_write_applies_once(db):
    t, u = two_tables(db, optimizer=SGD(lr=1))
    write = Features(["T", "U"], [[0], [2]]).backward([[[1, 1], [5, 5]]])
    name = f"features-{np.random.default_rng().integers(2**62)}"
    assert db.write([write], write_id=name) == db.write([write], write_id=name)
    with pytest.raises(Conflict):
        db.write([Features(["T", "T"], [[0], [2]]).backward(write.grads)], write_id=name)
    assert (rows_of(t), rows_of(u)) == ([[0, 1], *T[1:]], [*U[:2], [45, 55]])


@pytest.mark.only("dense")
def test_dense_and_keyed_tables_share_an_op(db):
    make(db, optimizer=SGD(lr=1))
    keyed = db.create_table("K", dim=2, optimizer=SGD(lr=1))
    keyed.put([7], [[1, 1]])
    op = Features(["T", "K"], [[0, 1], [7, 99]])
    (result,) = db.read([op])
    assert result.rows.tolist() == [[[1, 2], [1, 1]], [[3, 4], [0, 0]]]
    assert result.found.tolist() == [[True, True], [True, False]]
    db.write([op.backward(np.ones((2, 2, 2)))])
    assert db.read([op])[0].rows.tolist() == [[[0, 1], [0, 0]], [[2, 3], [-1, -1]]]


def error_of(call, ops, kind=InvalidRequest):
    with pytest.raises(kind) as caught:
        call(ops)
    error = caught.value
    return str(error), (error.op, error.table, error.position)


@pytest.mark.floats
def test_an_absent_id_is_named_by_its_op_table_and_position(db, case):
    t, u = two_tables(db)
    kind = InvalidRequest if case[1] in ("dense", "host") else KeyNotFound
    before = Features(["T", "T"], [[0], [1]])
    bad = Features(["T", "U", "U"], [3, 3, 0, 3, 9], [[1, 1], [0, 2], [1, 0]], missing="error")
    backward = [before.backward(np.ones((1, 2, 2))), bad.backward(np.ones((2, 3, 2)))]
    for call, ops in (db.read, [before, bad]), (db.write, backward):
        message, fields = error_of(call, ops, kind)
        assert message.startswith("op 1, table 'U': ") and " at position 3 " in message
        assert fields == (1, "U", 3)
        assert kind is InvalidRequest or "(as are 1 more)" in message
        assert error_of(call, ops[1:], kind) == (message.removeprefix("op 1, "), (0, "U", 3))
    assert error_of(db.read, [before, Lookup("U", [0, 3], missing="error")], kind)[1] == (1, "U", 1)
    assert (rows_of(t), rows_of(u)) == (T, U)


@pytest.mark.floats
def test_a_bad_op_is_named(db):
    two_tables(db)
    make(db, [[1, 2, 3]], "wide")
    both, first = ["T", "U"], Features(["T", "T"], [[0], [1]])
    for op, problem, table, position in [
        (Features("T", [[0]]), "a list of table names", None, None),
        (Features([], [[0]]), "at least one table", None, None),
        (Features(["T", 7], [[0], [0]]), "name must be a string", None, None),
        (Features(both, [0, 1]), "ids must have shape [2, batch]", None, None),
        (Features(both, 0), "ids must have shape [2, batch]", None, None),
        (Features(both, [0, 1], [1, 1]), "lengths must have shape [2, batch]", None, None),
        (Features(both, [0], 1), "lengths must have shape [2, batch]", None, None),
        (Features(both, [[0], [1]], [[1], [1]]), "ids must be flat", None, None),
        (Features(both, [0, 1], [[1], [2]]), "add up to 3, but there are 2 ids", None, None),
        (Features(both, [0, 1], [[3, 0], [0, -1]]), "length -1 at position 3", "U", 3),
        (Features(both, [[0], [1]], weights=[1]), "one weight for each id", None, None),
        (Features(both, [[0], [1]], weights=[1, 1], mode="max"), "need mode 'sum'", None, None),
        (Features(both, [[0], [1]], dtype="int8"), "dtype must be", None, None),
        (Features(["T", "wide"], [[0], [0]]), "its dim is 3, but that of table 'T'", "wide", None),
    ]:
        message, fields = error_of(db.read, [first, op])
        assert problem in message and fields == (1, table, position), message
    gone = Features(["T", "gone"], [[0], [0]])
    assert error_of(db.read, [first, gone], NotFound)[1] == (1, "gone", None)
    many = Features(["T"] * 1023, np.zeros((1023, 1), int))
    assert db.read([many, Lookup("T", [0])])[0].rows.shape == (1, 1023, 2)
    assert "limit of 1024 ops" in error_of(db.read, [many, first])[0]


@pytest.mark.floats
@pytest.mark.parametrize("batch", [2, 5000])
def test_bad_gradients_are_named_and_change_nothing(db, batch):
    t, u = two_tables(db)
    ids, grads = np.zeros((2, batch), int), np.ones((batch, 2, 2), np.float32)
    op = Features(["T", "U"], ids)
    message, _ = error_of(db.write, [op.backward(grads.reshape(-1, 2))])
    assert f"need shape [{batch}, 2, 2]" in message
    weights = np.ones(ids.shape)
    weights[1, 1] = np.inf
    weighted = Features(["T", "U"], ids, weights=weights)
    assert error_of(db.write, [weighted.backward(grads)])[1] == (0, "U", batch + 1)
    grads[1, 1, 0] = np.nan
    message, fields = error_of(db.write, [op.backward(grads)])
    assert "non-finite gradient at position 3, column 0" in message and fields == (0, "U", 3)
    with pytest.raises(InvalidRequest, match="no backward pass"):
        Features(["T", "U"], ids, mode="max").backward(grads)
    assert (rows_of(t), rows_of(u)) == (T, U)


@pytest.mark.floats
def test_a_row_that_overflows_the_dtype_is_named(db):
    make(db)
    make(db, [[1, 40_000], [1, 70_000]], "U")
    summed = Features(["T", "U"], [0, 0, 0], [[1, 0], [0, 2]], dtype="float16")
    assert error_of(db.read, [summed]) == (
        "table 'U': the bag at position 3 has a value, in column 1, that is out of range for "
        "float16, which ends at 65504; read it as float32",
        (0, "U", 3),
    )
    single = Features(["T", "U"], [[0, 0], [1, 0]], dtype="float16")
    message, fields = error_of(db.read, [single])
    assert "at position 2 has a value, in column 1" in message and fields == (0, "U", 2)


@pytest.mark.only("int8")
def test_an_int8_table_is_not_trained(db):
    db.create_table("half", dim=2, num_rows=2, dtype="float16")
    make(db)
    write = Features(["half", "T"], [[0], [0]]).backward(np.ones((1, 2, 2)))
    message, fields = error_of(db.write, [write])
    assert "int8 table cannot be updated" in message and fields == (0, "T", None)
