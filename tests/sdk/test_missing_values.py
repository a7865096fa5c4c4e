"""These tests check that a missing value is rejected with its position, in any container."""

import subprocess
import sys

import numpy as np
import pytest

from column_support import COLUMNS, GRIDS, LISTS, RAGGED_LISTS, arrow, kinds, pandas, polars
from hotrows import SGD, InvalidRequest, Lookup
from hotrows._common.errors import Reason
from support import QUICK, contents, make, same_bits
from tiny_models import times

pytestmark = pytest.mark.filterwarnings("ignore:.*MaskedTensor")

SEEDS = range(2 if QUICK else 20)
DIM = 3
# Neighbouring keys would share a float64, and NumPy's own strings would drop the NUL.
KEYS = {
    "i": 2**62 + 1 + np.arange(12),
    "O": np.array([f"é{n // 2}" + "\0" * (n % 2) for n in range(12)], object),
}


def of_both_key_types(builders):
    return pytest.mark.parametrize(
        ("key_kind", "build"),
        [
            pytest.param(key_kind, *each.values, id=f"{name}-{each.id}")
            for key_kind, name in (("i", "int"), ("O", "str"))
            for each in kinds(builders, key_kind)
        ],
    )


def keyed(db, key_kind="i"):
    key_type = "string" if key_kind == "O" else "int64"
    table = db.create_table("T", dim=DIM, key_type=key_type, optimizer=SGD(lr=1))
    table.put(KEYS[key_kind].tolist(), np.arange(12 * DIM).reshape(12, DIM))
    return table


def draw_keys(rng, key_kind, shape):
    # pandas' categories end at a NUL, so no two of these keys differ by that alone.
    return rng.choice(KEYS[key_kind][[1, 2, 5, 6, 9, 10]], shape)


def draw_mask(rng, shape):
    mask = rng.random(shape) < 0.15
    mask.flat[rng.integers(mask.size)] = True
    return mask


def draw_floats(rng, shape):
    return rng.standard_normal(shape, np.float32)


def with_and_without(build, values, mask):
    return build(values, mask), build(values, np.zeros_like(mask))


def refused(call, *arguments, at, **options):
    with pytest.raises(InvalidRequest) as caught:
        call(*arguments, **options)
    assert (caught.value.reason, caught.value.position) == (Reason.MISSING_VALUE, at), caught.value
    return caught.value


def state(db, table):
    return contents(table), db.read([Lookup("T", [])])[0].version


def test_a_null_in_a_parquet_categorical_does_not_stand_for_another_key(db, tmp_path):
    pd, pq = pandas(), pytest.importorskip("pyarrow.parquet")
    pd.DataFrame({"user": pd.Categorical(["ann", None, "bob"])}).to_parquet(tmp_path / "f")
    ids = pq.read_table(tmp_path / "f")["user"]
    table = db.create_table("users", dim=1, key_type="string")
    table.put(["ann", "bob"], [[1], [2]])
    for call in (table.lookup, table.delete, lambda ids: table.update(ids, np.ones((3, 1)))):
        with pytest.raises(InvalidRequest, match="position 1 is null"):
            call(ids)
        error = refused(call, ids, at=1)
        assert (error.table, error.op) == ("users", 0)
    assert contents(table) == {"ann": [1], "bob": [2]}


def test_masked_ids_and_a_bool_among_ids_are_rejected(db):
    table = make(db)
    with pytest.raises(InvalidRequest, match="position 1 is masked"):
        table.put(np.ma.array([1, 2, 3], mask=[0, 1, 0]), np.zeros((3, 2)))
    with pytest.raises(InvalidRequest, match="position 0 is a bool"):
        table.put([True, 2], np.zeros((2, 2)))
    assert table[[1, 2, 3]].tolist() == [[3, 4], [5, 6], [7, 8]]


def check_ids(db, key_kind, build, shape_of):
    table = keyed(db, key_kind)
    before = state(db, table)
    for rng in map(np.random.default_rng, SEEDS):
        ids = draw_keys(rng, key_kind, shape_of(rng))
        mask, plain = draw_mask(rng, ids.shape), ids.tolist()
        at, rows = mask.argmax(), np.ones((*ids.shape, DIM))
        bad, good = with_and_without(build, ids, mask)
        bags = {"lengths": [len(ids)]} if ids.ndim == 1 else {}
        refused(table.lookup, bad, at=at)
        refused(table.pool, bad, **bags, at=at)
        refused(table.put, bad, rows, at=at)
        refused(table.update, bad, rows, at=at)
        refused(table.delete, bad, at=at)
        refused(db.compute, "Relu", Lookup("T", bad), at=at)
        assert same_bits(table[good], table[plain])
        assert same_bits(table.pool(good, **bags).rows, table.pool(plain, **bags).rows)

        queries = rows[0] if ids.ndim == 1 else rows[:, 0]
        refused(table.search, queries, exclude=bad, at=at)
        found = [table.search(queries, k=12, exclude=each).keys.tolist() for each in (good, plain)]
        assert found[0] == found[1]
    assert state(db, table) == before


@of_both_key_types(COLUMNS)
def test_a_missing_value_is_rejected_in_a_column_of_ids(local, key_kind, build):
    check_ids(local, key_kind, build, lambda rng: rng.integers(3, 30))


@of_both_key_types(GRIDS)
def test_a_missing_value_is_rejected_in_a_grid_of_ids(local, key_kind, build):
    check_ids(local, key_kind, build, lambda rng: rng.integers(3, 6, 2))


@pytest.mark.parametrize("build", kinds(GRIDS, "f"))
def test_a_missing_value_is_rejected_in_rows_gradients_and_queries(local, build):
    table = keyed(local)
    for rng in map(np.random.default_rng, SEEDS):
        ids = KEYS["i"][: rng.integers(3, 12)]
        rows = draw_floats(rng, (len(ids), DIM))
        mask, before = draw_mask(rng, rows.shape), state(local, table)
        bad, good = with_and_without(build, rows, mask)
        at = mask.argmax() // DIM
        refused(table.put, ids, bad, at=at)
        refused(table.update, ids, bad, at=at)
        refused(local.write, [Lookup("T", ids).backward(bad)], at=at)
        refused(table.search, bad, at=at)
        assert state(local, table) == before

        assert same_bits(table.search(good).scores, table.search(rows).scores)
        table.put(ids, good)
        assert same_bits(table[ids], rows)
        table.update(ids, good)
        assert not table[ids].any()


def check_weights(db, build, shape, **bags):
    table = keyed(db)
    for rng in map(np.random.default_rng, SEEDS):
        ids = draw_keys(rng, "i", shape)
        weights, mask = draw_floats(rng, ids.shape), draw_mask(rng, ids.shape)
        bad, good = with_and_without(build, weights, mask)
        for given in (ids, ids.tolist()):
            refused(table.pool, given, weights=bad, **bags, at=mask.argmax())
            pooled = [table.pool(given, weights=each, **bags).rows for each in (good, weights)]
            assert same_bits(*pooled)


@pytest.mark.parametrize("build", kinds(COLUMNS, "f"))
def test_a_missing_value_is_rejected_in_a_column_of_weights(local, build):
    check_weights(local, build, 8, lengths=[3, 5])


@pytest.mark.parametrize("build", kinds(GRIDS, "f"))
def test_a_missing_value_is_rejected_in_a_grid_of_weights(local, build):
    check_weights(local, build, (4, 3))


@pytest.mark.parametrize("cell", [list, np.array])
def test_a_nan_inside_a_cell_of_pandas_is_rejected(local, cell):
    table = keyed(local)
    for rng in map(np.random.default_rng, SEEDS):
        ids, values = draw_keys(rng, "i", (4, DIM)), draw_floats(rng, (4, DIM))
        mask = draw_mask(rng, values.shape)
        bad, good = (
            pandas().Series(map(cell, each)) for each in (np.where(mask, np.nan, values), values)
        )
        refused(table.pool, ids, weights=bad, at=mask.argmax())
        refused(local.compute, "Abs", bad, at=mask.argmax())
        refused(table.put, ids[:, 0], bad, at=mask.any(axis=1).argmax())
        assert same_bits(table.pool(ids, weights=good).rows, table.pool(ids, weights=values).rows)


def test_a_null_weight_that_arrow_has_handed_to_pandas_is_rejected(local):
    column = arrow().table({"w": [[1.0], [None, 1.0, 1.0]]}).to_pandas()["w"]
    refused(make(local).pool, [[0], [1, 2, 3]], weights=column, at=1)


def test_ids_of_128_bits_in_polars(local):
    table, pl = keyed(local), polars()
    ids = KEYS["i"][:3].tolist()
    assert same_bits(table[pl.Series(ids, dtype=pl.Int128)], table[ids])
    refused(table.lookup, pl.Series([*ids, None], dtype=pl.Int128), at=3)


def test_a_nested_tensor_is_rejected_with_advice(local):
    torch = pytest.importorskip("torch")
    ids = torch.nested.nested_tensor([[0], [1, 2]], layout=torch.jagged)
    table = make(local)
    for call in table.lookup, table.pool:
        with pytest.raises(InvalidRequest, match=r"give its values\(\)"):
            call(ids)


@pytest.mark.parametrize("build", kinds(COLUMNS, "i"))
def test_a_missing_value_is_rejected_in_lengths_and_offsets(local, build):
    table = keyed(local)
    for rng in map(np.random.default_rng, SEEDS):
        lengths = rng.integers(0, 4, 6)
        ids = draw_keys(rng, "i", lengths.sum())
        for name, bounds in ("lengths", lengths), ("offsets", np.cumsum([0, *lengths])):
            mask = draw_mask(rng, bounds.shape)
            bad, good = with_and_without(build, bounds, mask)
            refused(table.pool, ids, **{name: bad}, at=mask.argmax())
            pooled = table.pool(ids, **{name: good})
            assert same_bits(pooled.rows, table.pool(ids, lengths=lengths).rows)


@of_both_key_types(RAGGED_LISTS)
def test_a_missing_value_is_rejected_in_bags_of_several_lengths(local, key_kind, build):
    table, like = keyed(local, key_kind), KEYS[key_kind]
    for rng in map(np.random.default_rng, SEEDS):
        bags = [draw_keys(rng, key_kind, size).tolist() for size in rng.permutation(5)]
        assert same_bits(table.pool(build(bags, like)).rows, table.pool(bags).rows)
        longest = [len(bag) for bag in bags].index(4)
        start, queries = sum(map(len, bags[:longest])), np.ones((5, DIM))

        bags[longest][within := rng.integers(4)] = None
        refused(table.pool, build(bags, like), at=start + within)
        refused(table.search, queries, exclude=build(bags, like), at=start + within)

        bags[longest] = None
        refused(table.pool, build(bags, like), at=start)
        # In exclude alone, a missing list has a meaning: it leaves nothing out.
        found = [table.search(queries, k=12, exclude=each) for each in (build(bags, like), bags)]
        assert found[0].keys.tolist() == found[1].keys.tolist()


@pytest.mark.parametrize("build", kinds(LISTS, "f"))
def test_a_whole_row_that_is_missing_is_rejected(local, build):
    table = keyed(local)
    for rng in map(np.random.default_rng, SEEDS):
        values, at = draw_floats(rng, (5, DIM)), rng.integers(5)
        rows = values.tolist()
        rows[at] = None
        refused(table.put, KEYS["i"][:5], build(rows, values), at=at)
        refused(local.compute, "Relu", build(rows, values), at=at * DIM)


@pytest.mark.parametrize("build", kinds(GRIDS, "f"))
def test_a_missing_value_is_rejected_in_inputs_of_compute_and_of_a_model(local, build):
    model = local.load_model("m", times(2))
    for rng in map(np.random.default_rng, SEEDS):
        values = draw_floats(rng, (6, 1))
        mask = draw_mask(rng, values.shape)
        bad, good = with_and_without(build, values, mask)
        refused(local.compute, "Neg", bad, at=mask.argmax())
        refused(model.run, {"input": bad}, at=mask.argmax())
        assert same_bits(local.compute("Neg", good), -values)
        assert same_bits(model.run({"input": good})["output"], 2 * values)


@pytest.mark.parametrize("build", [kind for kind in kinds(COLUMNS, "i") if "nan" not in kind.id])
def test_integers_for_compute_stay_exact(local, build):
    for rng in map(np.random.default_rng, SEEDS):
        values, mask = draw_keys(rng, "i", 7), draw_mask(rng, 7)
        bad, good = with_and_without(build, values, mask)
        refused(local.compute, "Neg", bad, at=mask.argmax())
        assert same_bits(local.compute("Neg", good), -values)


def test_a_null_among_bools_for_compute_is_rejected(local):
    column = pandas().Series([True, False, None], dtype="boolean")
    refused(local.compute, "Not", column, at=2)
    assert local.compute("Not", column[:2]).tolist() == [False, True]


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        np.array,
        np.ma.array,
        lambda values: polars().Series(values),
        lambda values: arrow().array(values),
    ],
)
def test_a_nan_among_floats_is_a_value_for_compute_and_missing_among_ids(local, wrap):
    assert local.compute("IsNaN", wrap([1.0, np.nan])).tolist() == [False, True]
    refused(make(local).lookup, wrap([1.0, np.nan]), at=1)


def test_a_nan_in_a_pandas_column_that_arrow_backs_is_missing(local):
    for values in [1.0, np.nan], [[1.0], [np.nan]]:
        column = pandas().Series(pandas().arrays.ArrowExtensionArray(arrow().array(values)))
        refused(local.compute, "Neg", column, at=1)
        assert local.compute("Neg", column[:1]).ravel().tolist() == [-1]


def test_cells_that_require_gradients_are_rejected_with_the_cause(local):
    table, row = keyed(local), pytest.importorskip("torch").ones(DIM, requires_grad=True)
    objects = np.empty(1, object)
    objects[0] = row
    for cells in [row], objects, pandas().Series(objects):
        with pytest.raises(InvalidRequest, match="requires grad"):
            table.put([0], cells)


def test_the_nan_that_pandas_makes_of_none_is_missing_everywhere(local):
    column, table = pandas().Series([1, None, 2]), make(local)
    for weights in (column, column.array):
        refused(lambda given: table.pool([0, 1, 2], lengths=[3], weights=given), weights, at=1)
    for values in (column, column.to_frame()):
        refused(lambda given: local.compute("Neg", given), values, at=1)


@of_both_key_types(COLUMNS)
def test_a_missing_value_is_rejected_in_keys_of_a_load(local, key_kind, build):
    keys, rows = KEYS[key_kind][[1, 2, 5, 6, 9]], np.arange(5.0)[:, None]
    mask = draw_mask(np.random.default_rng(len(build.__name__)), 5)
    bad, good = with_and_without(build, keys, mask)
    with pytest.raises(InvalidRequest, match=rf"row {mask.argmax()} .*fill in the missing"):
        local.load("t", rows, keys=bad)
    assert local.tables() == []
    loaded = local.load("t", rows, keys=good)
    assert contents(loaded) == dict(zip(keys.tolist(), rows.tolist(), strict=True))


@pytest.mark.parametrize(
    "build", [each for each in kinds(GRIDS, "f") if not each.id.endswith(("frame", "table"))]
)
def test_a_missing_value_is_rejected_in_rows_of_a_load(local, build, request):
    rng = np.random.default_rng(len(request.node.name))
    rows, mask = draw_floats(rng, (5, DIM)), draw_mask(rng, (5, DIM))
    bad, good = with_and_without(build, rows, mask)
    with pytest.raises(InvalidRequest, match=rf"index \[{mask.argmax() // DIM}, .*fill in the"):
        local.load("t", bad)
    assert local.tables() == []
    assert same_bits(local.load("t", good).to_numpy()[1], rows)


@pytest.mark.parametrize("names", ["xyz", ["e0", "e1", "e2"]])
def test_a_parquet_column_of_nulls_alone_is_not_left_out_of_the_rows(local, tmp_path, names):
    pa, pq = arrow(), pytest.importorskip("pyarrow.parquet")
    columns = [[7, 8], [0.5, 1.5], [2.5, 3.5], pa.nulls(2)]
    pq.write_table(pa.table(columns, ["id", *names]), tmp_path / "bad")
    with pytest.raises(
        InvalidRequest, match=f"'{names[2]}' may be part of the rows, but it is null"
    ):
        local.load("t", tmp_path / "bad")
    pq.write_table(pa.table(columns, ["id", "e0", "e1", "comment"]), tmp_path / "good")
    assert contents(local.load("t", tmp_path / "good")) == {7: [0.5, 2.5], 8: [1.5, 3.5]}


def test_a_masked_field_of_records_is_not_loaded(local):
    records = np.ma.array([(7, 0.5), (8, 1.5)], dtype=[("id", "i8"), ("x", "f4")])
    assert contents(local.load("t", records)) == {7: [0.5], 8: [1.5]}
    records["x"][1] = np.ma.masked
    with pytest.raises(InvalidRequest, match=r"index \[1\] is masked"):
        local.load("u", records)


@of_both_key_types(GRIDS)
def test_a_missing_value_is_rejected_in_ids_of_torch_layers(local, key_kind, build):
    layers = pytest.importorskip("hotrows.torch")
    table, rng = keyed(local, key_kind), np.random.default_rng(0)
    padding = KEYS[key_kind].tolist()[1]  # It is left out, which must not shift a position.
    for layer in (layers.Embedding(table), layers.EmbeddingBag(table, padding_idx=padding)):
        ids, mask = draw_keys(rng, key_kind, (4, 3)), draw_mask(rng, (4, 3))
        bad, good = with_and_without(build, ids, mask)
        assert refused(layer, bad, at=mask.argmax()).table == "T"
        assert layer(good).tolist() == layer(ids.tolist()).tolist()


@pytest.mark.parametrize("build", kinds(GRIDS, "f"))
def test_a_missing_value_is_rejected_in_weights_of_a_torch_bag(local, build):
    layer = pytest.importorskip("hotrows.torch").EmbeddingBag(keyed(local), mode="sum")
    rng = np.random.default_rng(1)
    ids, weights, mask = (
        draw_keys(rng, "i", (4, 3)),
        draw_floats(rng, (4, 3)),
        draw_mask(rng, (4, 3)),
    )
    bad, good = with_and_without(build, weights, mask)
    for given in (ids, ids.tolist()):
        refused(layer, given, None, bad, at=mask.argmax())
        assert layer(given, None, good).tolist() == layer(given, None, weights).tolist()
    refused(layer, ids.reshape(-1), np.ma.array([0, 2], mask=[0, 1]), at=1)


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_frame_of_signed_and_unsigned_ids_stays_exact(local, library):
    table, keys = keyed(local), KEYS["i"]
    frame = library().DataFrame({"a": keys[:6], "b": keys[6:].astype(np.uint64)})
    assert same_bits(table[frame], table[keys.reshape(2, 6).T])


def test_a_mask_on_out_would_hide_rows(local):
    with pytest.raises(InvalidRequest, match="out has a mask"):
        make(local).lookup([0], out=np.ma.masked_all((1, 2), np.float32))


WITHOUT_LIBRARIES = """
import sys
import numpy as np

sys.modules["pyarrow"] = None
import hotrows

table = hotrows.connect(sys.argv[1]).create_table("T", dim=1)
table.put([np.int64(1), 2], np.ma.array([[1], [2]]))
try:
    table.pool([[1], [None]])
except hotrows.InvalidRequest as error:
    print(error.reason, {"pandas", "polars", "torch"} & set(sys.modules))
"""


def test_the_check_needs_no_library_that_the_caller_does_not_use(server):
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, server.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "MISSING_VALUE set()\n", done.stderr
