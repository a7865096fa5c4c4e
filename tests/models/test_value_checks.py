"""These tests check that a run fails exactly when it would otherwise give a wrong value."""

from collections import deque

import ml_dtypes
import numpy as np
import pytest
from graph_support import launches, model, prepare, run

from column_support import arrow, pandas, polars
from hotrows import Features, InvalidRequest, Lookup, Pool, Stack
from hotrows._common.errors import Reason

LOWEST = np.finfo(np.float16).min
LOWEST_FLOAT32 = np.finfo(np.float32).min


def identity(dtype):
    return model(f"({dtype}[] x) => ({dtype}[] y) {{ y = Identity(x) }}")


def scalar_tensor(value):
    return pytest.importorskip("torch").tensor(value)


def rejected(reason, message, function, *arguments, **keywords):
    with pytest.raises(InvalidRequest, match=message) as caught:
        function(*arguments, **keywords)
    assert caught.value.reason == reason
    return caught.value


def test_an_overflow_of_float16_is_rejected_and_affects_no_later_run(db):
    text = "(float[n, 1] x) => (float[n, 1] y) { y = MatMul(x, w) }"
    scorer = db.load_model("m", model(text, w=np.float32([[300]])), dtype="float16")
    for _ in range(2):
        assert scorer.run({"x": [[2], [1]]})["y"].tolist() == [[600], [300]]
        for x, op in ([[1], [300]], "MatMul"), ([[np.inf], [-300]], "MatMul"), ([[1e5]], "Cast"):
            with pytest.raises(InvalidRequest, match=f"{op}: a value overflows float16"):
                scorer.run({"x": x})
        assert scorer.run({"x": [[-np.inf], [1]]})["y"].tolist() == [[-np.inf], [300]]


HIDING = [
    "y = Sigmoid(p)",
    "y = Tanh(p)",
    "q = Neg(p)  y = Relu(q)",
    "q = Neg(p)  y = Softmax(q)",
    "q = Add(p, x)  y = Sigmoid(q)",
    "q = Greater(p, x)  y = Where(q, x, x)",
    "y = Div(x, p)",
]


@pytest.mark.parametrize(("kind", "dtype"), [("float", "float16"), ("float16", None)])
def test_an_overflow_that_a_later_op_would_hide_is_rejected(device, kind, dtype):
    stored = np.float16 if dtype is None else np.float32
    x, w = np.array([[300, 1]], stored), np.diag([300, 1]).astype(stored)
    for rest in HIDING:
        text = f"({kind}[n, 2] x) => ({kind}[n, 2] y) {{ p = MatMul(x, w)  {rest} }}"
        loaded = prepare(model(text, w=w), dtype)
        rejected(Reason.VALUE_OUT_OF_RANGE, "node 0, MatMul: .* float16", run, loaded, device, x=x)


@pytest.mark.parametrize(
    "step", ["Add(x, x)", "Mul(x, x)", "Exp(x)", "ReduceSum(x)", "Div(x, tiny)", "Mul(big, big)"]
)
def test_any_arithmetic_that_overflows_is_rejected(device, step):
    text = f"(float16[n] x) => (float16[] y) {{ p = {step}  y = Sigmoid(p) }}"
    loaded = prepare(model(text, tiny=np.float16(0.01), big=np.float16(300)))
    x = np.float16([40000, 40000] if "Exp" not in step else [12])
    rejected(Reason.VALUE_OUT_OF_RANGE, "overflows float16", run, loaded, device, x=x)


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: [list(row) for row in zip(a, b, strict=True)],
        lambda a, b: np.array([a, b], object).T,
        lambda a, b: pandas().DataFrame({"a": a, "b": b}),
        lambda a, b: polars().DataFrame({"a": a, "b": b}),
        lambda a, b: arrow().table({"a": a, "b": b}),
        lambda a, b: deque(map(deque, zip(a, b, strict=True))),
        lambda a, b: [list(map(np.array, row)) for row in zip(a, b, strict=True)],
        lambda a, b: [list(map(scalar_tensor, row)) for row in zip(a, b, strict=True)],
        lambda a, b: polars().DataFrame({"a": a, "b": b}).to_struct(),
        lambda a, b: pandas().Series(map(list, zip(a, b, strict=True))),
    ],
    ids=[
        "lists",
        "objects",
        "pandas",
        "polars",
        "arrow",
        "deques",
        "0-d arrays",
        "0-d tensors",
        "struct",
        "cells",
    ],
)
def test_an_integer_beside_floats_is_not_rounded(local, build):
    copy, floats = local.load_model("m", identity("float")), [0.5, 2.0**24 + 1]
    for integer in 2**24 + 1, -(2**60) - 1:
        with pytest.raises(InvalidRequest, match=f"cannot hold the integer {integer}") as caught:
            copy.run({"x": build(floats, [1, integer])})
        assert (caught.value.reason, caught.value.position) == (Reason.VALUE_OUT_OF_RANGE, 3)
    assert copy.run({"x": build(floats, [1, 2**40])})["y"].tolist() == [[0.5, 1], [2**24, 2**40]]


def test_an_integer_in_a_list_of_frames_is_not_rounded(local):
    frames = [pandas().DataFrame({"a": [0.5], "b": [integer]}) for integer in (1, 2**24 + 1)]
    rejected(Reason.VALUE_OUT_OF_RANGE, "16777217 at position 3", local.compute, "Abs", frames)


def test_an_integer_in_a_polars_column_of_mixed_cells_is_not_rounded(local):
    pl, record = polars(), {"a": 0.5, "b": 2**24 + 1}
    records = pl.Series([[record]])
    objects = pl.Series(list(record.values()), dtype=pl.Object)
    for column in objects, records, records.list.to_array(1):
        rejected(Reason.VALUE_OUT_OF_RANGE, "16777217 at position 1", local.compute, "Abs", column)
    assert local.compute("Abs", pl.Series([[0.5, -(2.0**25)]])).tolist() == [[0.5, 2**25]]


def test_a_large_float_in_an_array_of_objects_without_axes_is_kept(local):
    assert local.compute("Abs", np.array(-(2.0**25), object)).tolist() == 2**25


def test_a_value_that_an_input_cannot_hold_has_a_position(local):
    for kind, values in ("float", [[1, 2], [2**24 + 1, 3]]), ("float16", [[1, 2], [1e5, 3]]):
        with pytest.raises(InvalidRequest, match="cannot hold") as caught:
            local.load_model(kind, identity(kind)).run({"x": values})
        assert caught.value.position == 2


def test_rows_that_overflow_an_input_are_rejected(local):
    local.load("T", [[1e5, 1], [4e4, 1], [3.4e38, 1]])
    half = local.load_model("h", identity("float16"))
    for rows, op, position in (
        (Lookup("T", [1, 1, 0]), 0, 2),
        (Pool("T", [[1], [1, 1]]), 0, 1),
        (Stack([Lookup("T", [1, 1]), Lookup("T", 0)]), 1, 0),
        (Stack([Lookup("T", [1, 1, 0]), Lookup("T", 1)]), 0, 2),
    ):
        error = rejected(Reason.VALUE_OUT_OF_RANGE, "input 'x'.* float16", half.run, {"x": rows})
        assert (error.table, error.op, error.position) == ("T", op, position)
    local.create_table("zeros", dim=2, num_rows=1)
    inputs = {"x": Features(["zeros", "T"], [[0, 0], [1, 0]])}
    error = rejected(Reason.VALUE_OUT_OF_RANGE, "input 'x'.* float16", half.run, inputs)
    assert (error.table, error.op, error.position) == ("T", 0, 3)
    assert half.run({"x": Lookup("T", [1])})["y"].tolist() == [[40000, 1]]
    brain = local.load_model("b", identity("bfloat16"))
    for x in Lookup("T", [2]), [3.4e38]:
        rejected(Reason.VALUE_OUT_OF_RANGE, "input 'x'.* bfloat16", brain.run, {"x": x})
    assert brain.run({"x": [LOWEST_FLOAT32]})["y"].tolist() == [-np.inf]


MASKED = {
    "an input": "s = Add(p, mask)",
    "two masks": "m = Add(mask, mask)  s = Add(p, m)",
    "a temperature": "m = Add(p, mask)  s = Div(m, half)",
    "a cast constant": "m = Cast<to = 10>(wide)  s = Add(p, m)",
    "a clamp": "m = Add(p, mask)  s = Max(m, lowest)",
}


@pytest.mark.parametrize("case", MASKED)
def test_a_mask_before_a_softmax_needs_no_second_pass_for_overflow(local, monkeypatch, case):
    text = f"""(float16[n, 2] x, float16[n, 2] mask) => (float16[n, 2] y) {{
        p = MatMul(x, w)  {MASKED[case]}  y = Softmax(s)
    }}"""
    numbers = {"half": np.float16(0.5), "lowest": LOWEST, "wide": np.float32([0, -1e9])}
    masked = local.load_model("m", model(text, w=np.eye(2, dtype=np.float16), **numbers))
    monkeypatch.delattr("hotrows_server._models.evaluator.Evaluator.check_overflow")
    y = masked.run({"x": [[-50, -40]] * 2, "mask": [[0, LOWEST], [0, -np.inf]]})["y"]
    assert y.dtype == np.float16 and y.tolist() == [[1, 0], [1, 0]]


def test_infinities_that_float32_would_also_give_are_kept(device):
    text = """(float16[n] x, float16[n] mask) => (float16[1] y, float16[n] z) {
        s = Add(x, mask)  y = ReduceMax(s)  z = Reciprocal(mask)
    }"""
    inputs = {"x": np.float16([-50, -40, 9]), "mask": np.float16([0, LOWEST, -np.inf])}
    y, z = run(prepare(model(text)), device, **inputs)
    assert y.tolist() == [-50] and z[0] == np.inf


@pytest.mark.parametrize(("dtype", "sums"), [(None, 0), ("float16", 2), ("bfloat16", 1)])
def test_overflow_detection_takes_few_kernels(device, dtype, sums):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, w)  s = Add(q, r)  y = Sigmoid(s)
    }"""
    x = np.eye(2, dtype=np.float32)
    calls = launches(prepare(model(text, w=x), dtype), device, x=x)
    assert [kernel for kernel, _ in calls].count("reduce") == sums


@pytest.mark.parametrize(
    ("dtype", "held", "changed"),
    [
        ("float", [2**24, 2**24 + 2, -(2**63)], [2**24 + 1, -(2**24) - 1, 2**63 - 1]),
        ("float16", [2048, -2050, 65504], [2049, 65505, 2**16]),
        ("bfloat16", [256, 258, 2**40], [257]),
        ("int32", [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1]),
        ("bool", [0, 1], [2, -1]),
    ],
)
def test_an_integer_that_an_input_cannot_hold_exactly_is_rejected(local, dtype, held, changed):
    same = local.load_model("m", identity(dtype))
    assert same.run({"x": held})["y"].tolist() == held
    for value in changed:
        rejected(Reason.VALUE_OUT_OF_RANGE, f"cannot hold {value}$", same.run, {"x": [0, value]})


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_inputs_on_the_gpu_are_checked_too(local):
    cupy = pytest.importorskip("cupy")
    half = local.load_model("m", identity("float16"))
    assert half.run({"x": cupy.array([2050])})["y"].tolist() == [2050]
    for x in cupy.array([2049]), cupy.array([1e5], "float32"):
        rejected(Reason.VALUE_OUT_OF_RANGE, "cannot hold", half.run, {"x": x})


def test_a_bfloat16_array_that_overflows_a_float16_input_is_rejected(local):
    x = np.array([65536], ml_dtypes.bfloat16)
    half = local.load_model("m", identity("float16"))
    rejected(Reason.VALUE_OUT_OF_RANGE, "cannot hold 65536", half.run, {"x": x})


def test_a_float64_constant_beyond_float32_is_rejected():
    text = "(float[n] x) => (float[n] y) { y = Min(x, c) }"
    rejected(Reason.VALUE_OUT_OF_RANGE, "'c', .* cannot hold 1e.300", prepare, model(text, c=1e300))
    prepare(model(text, c=np.finfo(np.float64).max))


@pytest.mark.parametrize("op", ["Div", "Mod", "Pow"])
def test_integer_division_by_zero_is_rejected_in_a_run_and_in_constants(local, op):
    text = f"(int64[n] a, int64[n] b) => (int64[n] y) {{ y = {op}(a, b) }}"
    loaded, b = local.load_model("m", model(text)), -1 if op == "Pow" else 0
    rejected(Reason.DIVISION_BY_ZERO, f"node 0, {op}: .*zero", loaded.run, {"a": [0], "b": [b]})
    assert loaded.run({"a": [0], "b": [1]})["y"].tolist() == [0]
    rejected(Reason.DIVISION_BY_ZERO, "zero", prepare, model(text, a=[0], b=[b]))


def test_shape_arithmetic_that_divides_by_zero_is_rejected_only_at_those_shapes(local):
    text = """(float[n] x) => (int64[1] y) {
        size = Shape(x)  thousands = Div(size, thousand)  y = Div(size, thousands)
    }"""
    loaded = local.load_model("m", model(text, thousand=1000))
    rejected(Reason.DIVISION_BY_ZERO, "node 2, Div", loaded.run, {"x": np.zeros(5)})
    assert loaded.run({"x": np.zeros(2002)})["y"].tolist() == [1001]


def test_a_value_that_where_discards_is_not_rejected(local):
    text = """(float[n] x, int64[n] d) => (int64[n] y) {
        log = Log(x)  whole = Cast<to = 7>(log)  part = Div(whole, d)  large = Add(part, one)
        small = Equal(x, zero)  y = Where(small, d, large)
    }"""
    numbers = {"one": 1, "zero": np.float32(0)}
    loaded = local.load_model("m", model(text, **numbers))
    assert loaded.run({"x": [0, 100], "d": [0, 2]})["y"].tolist() == [0, 3]
    rejected(Reason.VALUE_OUT_OF_RANGE, "node 1, .*NaN", loaded.run, {"x": [0, -1], "d": [0, 2]})
    rejected(Reason.DIVISION_BY_ZERO, "node 2, .*zero", loaded.run, {"x": [0, 100], "d": [0, 0]})
    folded = prepare(model(text, x=np.float32([0, 100]), d=[0, 2], **numbers))
    assert folded.ops == [] and run(folded, "cpu")[0].tolist() == [0, 3]


def test_a_value_is_rejected_if_any_of_its_uses_keeps_it(device):
    text = """(int64[n] a, bool[n] first, bool[n] second) => (int64[n] y, int64[n] z) {{
        q = Div(a, a)  y = Where(first, q, a)  z = {}
    }}"""
    inputs = {"a": [0, 5], "first": [False, True], "second": [True, False]}
    y, z = run(prepare(model(text.format("Where(second, a, q)"))), device, **inputs)
    assert y.tolist() == z.tolist() == [0, 1]
    for use in "Where(second, q, a)", "Neg(q)":
        loaded = prepare(model(text.format(use)))
        rejected(Reason.DIVISION_BY_ZERO, "node 0, .*by zero", run, loaded, device, **inputs)


def test_an_attention_mask_broadcasts_in_opset_23_and_is_padded_in_opset_24(device):
    text = """(float[1, 1, 3, 1] q, float[1, 1, 3, 1] v, bool[1, 1, 3, ?] mask)
        => (float[1, 1, 3, 1] y) { y = Attention(q, q, v, mask) }"""
    v = np.float32([0, 3, 6]).reshape(1, 1, 3, 1)

    def attend(opset, length):
        mask = np.ones((1, 1, 3, length), bool)
        return run(prepare(model(text, opset)), device, q=v * 0, v=v, mask=mask)[0][0, 0, :, 0]

    np.testing.assert_allclose([attend(23, 1), attend(24, 1)], [[3] * 3, [0] * 3], 1e-6)
    np.testing.assert_allclose(attend(24, 2), 1.5, 1e-6)
    with pytest.raises(InvalidRequest, match="does not broadcast"):
        attend(23, 2)
