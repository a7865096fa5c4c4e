"""These tests check the inputs that `model.run` accepts and rejects."""

import numpy as np
import pytest
from run_support import DOUBLER, SCORER, joiner, parsed, runner_of

import hotrows
import hotrows_server
from hotrows import InvalidRequest, KeyNotFound, Lookup, NotFound, Pool, Stack
from support import T, make, need_gpu


def test_a_run_takes_arrays_and_read_ops_and_returns_their_version(db):
    make(db)
    words = db.create_table("words", dim=2, key_type="string")
    model = db.load_model("m", SCORER)
    version = words.put(["a"], [[100, 200]])
    ops = [
        Lookup("T", [0, 1]),
        Pool("T", [[0, 1], []], mode="mean"),
        Lookup("words", ["a", "absent"]),
        Lookup("T", [9, 3], missing="skip"),
    ]
    for _ in range(2):  # The second is a replay.
        out = model.run({"sparse": Stack(ops), "dense": [[1, 0], [0, 1]]})
        assert list(out) == ["score", "sum"] and len(out) == 2 and out.version == version
        assert out["sum"].tolist() == [[103, 205], [10, 12]]
        assert out["score"].tolist() == [103, 12] and out["score"].dtype == np.float32
    out = model.run({"dense": Pool("T", [[0, 1]]), "sparse": Lookup("T", [[0, 1, 2]])})
    assert out["score"].tolist() == [4 * 9 + 6 * 12]


def test_a_batch_of_one_is_broadcast(db):
    make(db)
    scorer, joined = db.load_model("m", SCORER), db.load_model("j", joiner("batch", "batch"))
    ops = [Lookup("T", 0), Lookup("T", [1]), Lookup("T", [1, 2, 3]), Pool("T", [[0, 0]])]
    out = scorer.run({"dense": Lookup("T", 0), "sparse": Stack(ops)})
    assert out["sum"].tolist() == [[9, 14], [11, 16], [13, 18]]
    assert out["score"].tolist() == [37, 43, 49]
    out = joined.run({"user": [[9, 9]], "item": Lookup("T", [0, 1])})
    assert out["y"].tolist() == [[9, 9, 1, 2], [9, 9, 3, 4]]
    assert joined.run({"user": [[9, 9]], "item": Lookup("T", [])})["y"].shape == (0, 4)


def test_axes_of_different_names_are_one_batch_only_if_they_must_be(local):
    inputs = {"user": [[1, 10]], "item": T}
    assert local.load_model("j", joiner("a", "b")).run(inputs)["y"].shape == (4, 4)
    all_pairs = parsed("""(float[users, 2] user, float[items, 2] item) => (float[users, items] y)
        { y = Gemm <transB = 1> (user, item) }""")
    assert local.load_model("p", all_pairs).run(inputs)["y"].tolist() == [[21, 43, 65, 87]]


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8", "bool"])
def test_numbers_of_any_kind_suit_an_input_of_floats(local, dtype):
    x = np.array([[1, 0], [1, 1]], dtype).T
    assert local.load_model("m", DOUBLER).run({"x": x})["y"].tolist() == [[2, 2], [0, 2]]


def test_rows_of_16_bits_are_widened(local):
    make(local, dtype="bfloat16")
    y = local.load_model("m", DOUBLER).run({"x": Lookup("T", [1], dtype="float16")})["y"]
    assert y.dtype == np.float32 and y.tolist() == [[6, 8]]


REFUSALS = [
    ({"dense": T}, "input 'sparse' is missing; its inputs are 'dense', 'sparse'"),
    ({"dense": T, "sparse": None}, "input 'sparse' is missing"),
    ({"dense": T, "sparse": [T], "x\n": T}, r"it has no input 'x\\n'"),
    (
        {"dense": [[1, 2, 3]], "sparse": [T]},
        r"'dense' has shape \[1, 3\], but must have \[batch, 2",
    ),
    ({"dense": T, "sparse": [T, T]}, "'sparse' has a batch of 2, but input 'dense' of 4"),
    ({"dense": ["a"], "sparse": [T]}, "input 'dense' must be real numbers"),
    ({"dense": T, "sparse": Stack([])}, "a Stack needs at least one op"),
    ({"dense": T, "sparse": Stack([T])}, "Stack takes Lookup and Pool ops, not list"),
    ({"dense": T, "sparse": Stack(Lookup("T", 0))}, "Stack takes a list"),
    ({"dense": T, "sparse": Stack([Lookup("T", [[0]])])}, r"op 0 of the Stack gives shape \(1, 1,"),
    ({"dense": T, "sparse": Stack([Lookup("T", 0), Lookup("wide", 0)])}, "op 1 .* dim 3, but op 0"),
    ({"dense": T, "sparse": Stack([Lookup("T", [0] * n) for n in (4, 3)])}, "3 rows, but an earl"),
    ({"dense": T, "sparse": Stack([Lookup("T", 0)] * 1025)}, "limit of 1,?024 ops"),
    ({"dense": T, "sparse": Stack([Lookup("T", [4])])}, "table 'T': id 4"),
    ({"dense": Lookup("T", [0], out=np.empty((1, 2), "f")), "sparse": [T]}, "rows stay"),
    ({"dense": T, "sparse": [Lookup("T", 0)]}, "list of read ops; put it in Stack"),
    ({0: T}, "name must be a string"),
    ([T, [T]], "a dict of the model's inputs by name, not list"),
]


def test_bad_inputs_are_rejected_by_name_and_affect_no_later_run(db):
    make(db)
    db.create_table("wide", dim=3)
    model = db.load_model("m", SCORER)
    for inputs, message in REFUSALS:
        with pytest.raises(InvalidRequest, match=message):
            model.run(inputs)
    for mistake, hint in (db.table("T"), "Lookup"), (db.table("T").lookup([0]), ".rows"):
        with pytest.raises(InvalidRequest, match=f"pass .*{hint}"):
            model.run({"dense": mistake, "sparse": [T]})
    with pytest.raises(NotFound, match="no table 'gone'"):
        model.run({"dense": Lookup("gone", [0]), "sparse": [T]})
    with pytest.raises(KeyNotFound, match="key 5"):
        db.load_model("d", DOUBLER).run({"x": Lookup("wide", [5], missing="error")})
    assert model.run({"dense": [[1, 1]], "sparse": [T]})["score"].tolist() == [36]
    db.drop_model("m")
    with pytest.raises(NotFound, match="no model 'm'"):
        model.run({"dense": [[1, 1]], "sparse": [T]})


def test_values_that_an_input_cannot_hold_are_rejected(local):
    whole = local.load_model("w", parsed("(int32[n] x) => (int32[n] y) { y = Neg(x) }"))
    half = local.load_model("h", parsed("(float16[n] x) => (float16[n] y) { y = Neg(x) }"))
    assert whole.run({"x": [2**31 - 1]})["y"].tolist() == [1 - 2**31]
    assert whole.run({"x": []})["y"].shape == (0,)
    assert half.run({"x": [65504.0, np.inf]})["y"].tolist() == [-65504, -np.inf]
    with pytest.raises(InvalidRequest, match="takes int32, which cannot hold 2147483648"):
        whole.run({"x": [2**31]})
    with pytest.raises(InvalidRequest, match="takes int32, not float32"):
        whole.run({"x": [1.5]})
    with pytest.raises(InvalidRequest, match="takes float16, which cannot hold 70000"):
        half.run({"x": [1.0, 70000.0]})


def test_a_fixed_batch_says_how_to_get_a_dynamic_one(local):
    with pytest.raises(InvalidRequest, match="export it with a dynamic batch size"):
        local.load_model("m", joiner(2, 2)).run({"user": T, "item": T})


def test_an_index_out_of_range_is_rejected_on_a_replay_too(local):
    model = local.load_model(
        "m",
        parsed("(int64[n] i) => (float[n] y) <float[3] w = {5, 6, 7}> { y = Gather(w, i) }"),
    )
    assert model.run({"i": [2, -3]})["y"].tolist() == [7, 5]
    for wrong in (3, -4, 2**62):
        with pytest.raises(InvalidRequest, match="out of range"):
            model.run({"i": [0, wrong]})
    assert model.run({"i": [1, 1]})["y"].tolist() == [6, 6]


def test_an_input_that_decides_a_shape_is_not_replayed_with_another(local):
    text = "(float[n, 2] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }"
    model = local.load_model("m", parsed(text))
    for shape in (1, 8), (8, 1), (2, 4):
        assert model.run({"x": T, "to": shape})["y"].shape == shape


def test_too_much_memory_and_too_large_a_reply_are_rejected_before_they_are_made(local):
    outer = "(float[n, 1] x) => (float[n, n] y) { y = Gemm <transB = 1> (x, x) }"
    model = local.load_model("m", parsed(outer))
    with pytest.raises(InvalidRequest, match="model 'm': with 'x' of .* over the limit of 1,024"):
        model.run({"x": np.ones((100_000, 1))})
    with pytest.raises(InvalidRequest, match="over the limit of 256 MiB"):
        model.run({"x": np.ones((9000, 1))})
    assert runner_of(local).nbytes == 0


def test_compute_takes_a_stack(db):
    make(db)
    stack = Stack([Lookup("T", [0, 1]), Pool("T", [[0, 1]])])
    assert db.compute("Neg", stack).tolist() == [[[-1, -2], [-4, -6]], [[-3, -4], [-4, -6]]]


def test_arrays_on_the_gpu_stay_there():
    need_gpu()
    cupy = pytest.importorskip("cupy")
    with hotrows_server.open(device="cuda") as db:
        make(db)
        model = db.load_model("m", joiner("batch", "batch"))
        outputs = [
            model.run({"user": cupy.full((1, 2), i), "item": Lookup("T", cupy.array([i, 3]))})["y"]
            for i in range(3)
        ]
        mixed = model.run({"user": [[0, 0]], "item": cupy.array(T, "float16")[::2]})["y"]
        with pytest.raises(hotrows.InvalidRequest, match="id 4"):
            model.run({"user": [[0, 0]], "item": Lookup("T", cupy.array([4]))})
    assert all(isinstance(y, cupy.ndarray) for y in [*outputs, mixed])
    assert [y.tolist() for y in outputs] == [[[i, i, *T[i]], [i, i, 7, 8]] for i in range(3)]
    assert mixed.tolist() == [[0, 0, 1, 2], [0, 0, 5, 6]]


@pytest.mark.parametrize("at", [0, 5001, 40_000])
def test_a_large_read_names_an_id_out_of_range(local, at):
    make(local)
    model, ids = local.load_model("m", DOUBLER), np.arange(40_001) % 4
    assert (model.run({"x": Lookup("T", ids)})["y"] == 2 * np.float32(T)[ids]).all()
    for wrong in (4, -1, -(2**63), 2**63 - 1):
        ids[at] = wrong
        with pytest.raises(InvalidRequest, match=f"id {wrong} at position {at} "):
            model.run({"x": Lookup("T", ids)})
        assert not model.run({"x": Lookup("T", ids, missing="skip")})["y"][at].any()
