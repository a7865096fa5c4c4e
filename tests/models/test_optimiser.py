"""These tests check the rewrites that loading makes to a graph, and that the results are kept."""

import itertools

import numpy as np
import pytest
from graph_support import launches, model, prepare, reference, run

from hotrows import InvalidRequest
from hotrows_server._models.load import optimiser

HALVES = ["float16", "bfloat16"]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def statistics(channels):
    rng = np.random.default_rng(0)
    values = rng.uniform(0.5, 2, (4, channels)).astype(np.float32)
    return dict(zip(["scale", "shift", "mean", "variance"], values, strict=True))


def check(device, proto, ops, dtype=None, tolerance=1e-5, **inputs):
    loaded = prepare(proto, dtype)
    assert ops is None or loaded.ops == ops
    for ours, theirs in zip(run(loaded, device, **inputs), reference(proto, inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False)
    return loaded


def test_constants_are_folded_and_dead_nodes_dropped(device):
    text = """(float[N, 3] x) => (float[N, 3] y, float[3] c) {
        e = Exp(w)  c = Add(e, w)  dead = Tanh(x)  unread = MatMul(dead, big)
        same = Identity(x)  kept = Dropout(same)  cast = CastLike(kept, w)  y = Mul(cast, c)
    }"""
    proto = model(text, w=normal(3), big=normal(3, 999))
    assert check(device, proto, ["Mul"], x=normal(2, 3)).nbytes == 12


@pytest.mark.parametrize("bias", ["", ", b"])
def test_batch_norm_is_folded_into_a_convolution(device, bias):
    text = f"""(float[N, 4, 6, 6] x) => (float[N, 6, 4, 4] y, float[N, 6, 4, 4] plain) {{
        c = Conv<group = 2>(x, w{bias})  plain = Conv<group = 2>(x, w{bias})
        y = BatchNormalization<epsilon = 0.1>(c, scale, shift, mean, variance)
    }}"""
    proto = model(text, w=normal(6, 2, 3, 3), b=normal(6), **statistics(6))
    check(device, proto, ["Conv", "Conv"], x=normal(2, 4, 6, 6))


NORM = "BatchNormalization(p, scale, shift, mean, variance)"
PRODUCTS = [
    (f"p = Gemm(x, w, b)  q = {NORM}  y = Relu(q)", ["MatMul+Add+Relu"]),
    (f"t = Transpose(w)  p = Gemm<transB = 1>(x, t)  y = {NORM}", ["Gemm"]),
    (f"p = Gemm<alpha = 2.0>(x, w, b)  y = {NORM}", ["Gemm", "BatchNormalization"]),
    ("p = Gemm(x, w, row)  y = Relu(p)", ["MatMul+Add+Relu"]),
    ("p = Gemm(x, w, column)  y = Relu(p)", ["Gemm", "Relu"]),
    ("p = Gemm<beta = 0.5>(x, w, b)  y = Relu(p)", ["Gemm", "Relu"]),
    ("p = Gemm(x, w, b)  y = Add(p, b)", ["Gemm", "Add"]),
    ("p = MatMul(x, w)  y = Add(b, p)", ["MatMul+Add"]),
    ("p = MatMul(x, w)  y = Add(p, column)", ["MatMul", "Add"]),
    ("p = MatMul(x, w)  y = Add(p, p)", ["MatMul", "Add"]),
    ("p = MatMul(x, w)  r = Relu(p)  y = Add(r, b)", ["MatMul+Add+Relu", "Add"]),
    ("p = MatMul(x, w)  r = Relu(p)  y = Sub(r, p)", ["MatMul", "Relu", "Sub"]),
    ('p = MatMul(x, w)  q = Add(p, b)  y = Gelu<approximate = "tanh">(q)', ["MatMul+Add+Gelu"]),
    ("p = MatMul(x, w)  q = Add(p, b)  y = Gelu(q)", ["MatMul+Add", "Gelu"]),
]


@pytest.mark.parametrize(("body", "ops"), PRODUCTS)
def test_nodes_after_a_matmul_are_fused_only_if_the_result_is_the_same(device, body, ops):
    weights = {"w": normal(3, 4), "b": normal(4), "row": normal(1, 4), "column": normal(4, 1)}
    proto = model(f"(float[4, 3] x) => (float[4, 4] y) {{ {body} }}", **weights, **statistics(4))
    check(device, proto, ops, x=normal(4, 3) / 2)


def test_a_batch_norm_after_a_batched_matmul_is_not_by_column(device):
    text = f"(float[2, 4, 3] x) => (float[2, 4, 4] y) {{ p = MatMul(x, w)  y = {NORM} }}"
    proto = model(text, w=normal(3, 4), **statistics(4))
    check(device, proto, ["MatMul", "BatchNormalization"], x=normal(2, 4, 3))


@pytest.mark.parametrize(("root", "ops"), [(2**0.5, ["Gelu"]), (1.5, None)])
def test_expanded_gelu_is_recognised(device, root, ops):
    text = """(float[N] x) => (float[N] y) {
        d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)
    }"""
    numbers = {"root": np.float32(root), "one": np.float32(1), "half": np.float32(0.5)}
    check(device, model(text, 13, **numbers), ops, x=normal(9))


def test_shape_arithmetic_and_views_launch_nothing(device):
    text = """(float[N, 6] x) => (float[3, N] y) {
        n = Shape<end = 1>(x)  each = Constant<value_ints = [2, 3]>()
        to = Concat<axis = 0>(n, each)
        r = Reshape(x, to)  one = Constant<value_int = 1>()  g = Gather<axis = 1>(r, one)
        y = Transpose(g)
    }"""
    check(device, model(text), None, x=normal(5, 6))
    assert launches(prepare(model(text)), device, x=normal(5, 6)) == []


@pytest.mark.parametrize("dtype", [None, *HALVES])
def test_a_convolution_reads_its_weights_in_place(device, dtype):
    text = """(float[N, 8, 8, 8] x) => (float[N, 8, 4, 4] y) {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  c = Conv(t, w)  y = Conv(c, w)
    }"""
    proto, x = model(text, w=normal(8, 8, 3, 3) / 8), normal(2, 8, 8, 8)
    check(device, proto, None, dtype, 0.05 if dtype else 1e-5, x=x)
    calls = launches(prepare(proto, dtype), device, x=x)
    copied = [arguments[1][3] for kernel, arguments in calls if kernel == "map"]
    assert copied and (8, 8, 3, 3) not in copied


@pytest.mark.parametrize("dtype", HALVES)
def test_sixteen_bits_halve_the_weights_and_keep_the_declared_dtypes(device, dtype):
    text = """(float[N, 8] x, int64[N] ids) => (float[N, 4] y) {
        e = Gather(table, ids)  j = Concat<axis = 1>(x, e)  p = Gemm(j, w, b)  y = Sigmoid(p)
    }"""
    proto = model(text, table=normal(10, 8), w=normal(16, 4) / 4, b=normal(4))
    ops = ["Gather", "Cast", "Concat", "Gemm", "Sigmoid", "Cast"]
    loaded = check(device, proto, ops, dtype, 0.01, x=normal(3, 8), ids=np.array([0, 9, -1]))
    assert loaded.nbytes * 2 == prepare(proto).nbytes


DELICATE = {
    "a mask that hides a whole row": "m = Mul(hidden, lowest)  s = Add(p, m)  y = Softmax(s)",
    "a fill": "h = Cast<to = 9>(hidden)  s = Where(h, lowest, p)  y = Softmax(s)",
    "a length that is clamped": "n = ReduceL2(p, last)  c = Clip(n, tiny)  y = Div(p, c)",
    "squares": """q = Mul(p, p)  n = ReduceSum(q, last)  a = Add(n, tiny)  r = Sqrt(a)
        y = Div(p, r)""",
    "a norm": "y = LayerNormalization<epsilon = 1e-12>(p, ones)",
    "a norm that is spelled out": """m = ReduceMean(p, last)  d = Sub(p, m)  q = Pow(d, two)
        v = ReduceMean(q, last)  a = Add(v, tiny)  r = Sqrt(a)  y = Div(d, r)""",
    "an input past 16 bits": "h = Mul(x, huge)  a = Abs(h)  o = Add(a, two)  y = Log(o)",
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("case", DELICATE)
def test_mixed_precision_keeps_sensitive_ops_accurate(device, dtype, case):
    text = f"""(float[3, 4] x, float[3, 4] hidden) => (float[3, 4] y) {{
        p = MatMul(x, w)  {DELICATE[case]}
    }}"""
    numbers = {"lowest": np.finfo(np.float32).min, "tiny": 1e-12, "two": 2, "huge": 1000}
    numbers = {name: np.float32(value) for name, value in numbers.items()}
    weights = {"w": np.eye(4, dtype=np.float32), "ones": np.ones(4, np.float32), "last": [-1]}
    x = np.float32([[0, 0, 0, 0], [1024, -512, 768, 256], [1, 2, 3, 4]])
    hidden = np.float32([[0, 1, 0, 0], [0, 0, 0, 1], [1, 1, 1, 1]])
    check(device, model(text, **weights, **numbers), None, dtype, 0.01, x=x, hidden=hidden)


def test_a_weight_that_does_not_fit_is_rejected_by_name(device):
    text = "(float[N, 1] x) => (float[N, 1] y) { y = MatMul(x, steep) }"
    proto = model(text, steep=np.float32([[2**17]]))
    with pytest.raises(InvalidRequest, match="weight 'steep' reaches 131072, .* fit in float16"):
        prepare(proto, "float16")
    assert run(prepare(proto, "bfloat16"), device, x=np.float32([[2]]))[0] == 2**18
    with pytest.raises(InvalidRequest, match="dtype must be .*, not 'int8'"):
        prepare(proto, "int8")


@pytest.mark.parametrize("dtype", [None, "float32", *HALVES])
def test_a_file_in_sixteen_bits_runs_in_any_dtype(device, dtype):
    text = "(float16[N, 3] x) => (float16[N, 4] y) { p = MatMul(x, w)  y = Softmax(p) }"
    proto = model(text, w=normal(3, 4).astype(np.float16))
    loaded = check(device, proto, None, dtype, 0.02, x=normal(2, 3).astype(np.float16))
    assert loaded.nbytes == (48 if dtype == "float32" else 24)


AFTER_A_PRODUCT = [
    f"y = {NORM}",
    f"q = {NORM}  y = Relu(q)",
    "y = Add(p, row)",
    "y = Add(p, deep)",
    "y = Add(column, p)",
    "q = Add(p, b)  y = Relu(q)",
    f"q = Add(p, b)  r = {NORM}  y = Sub(q, r)",
    f"q = {NORM}  r = Gemm(x, w, b)  y = Sub(q, r)",  # The weights are shared.
]


@pytest.mark.parametrize("shape", [(4,), (4, 4), (1, 4, 4), (2, 4, 4, 4)], ids=str)
@pytest.mark.parametrize("product", ["Gemm(x, w)", "Gemm<transB = 1>(x, w, b)", "MatMul(x, w)"])
def test_rewrites_give_what_the_graph_as_written_does_at_any_rank(monkeypatch, product, shape):
    weights = {"w": normal(4, 4), "b": normal(4), "row": normal(1, 4), "column": normal(4, 1)}
    weights |= {"deep": normal(1, 1, 4), **statistics(4)}
    ports = itertools.product([list(shape), []], ["float[] y", "float[] y, float[] p"])
    for (declared, outputs), rest in itertools.product(ports, AFTER_A_PRODUCT):
        if len(shape) == 1 and NORM in rest:
            continue
        text = f"(float{declared} x) => ({outputs}) {{ p = {product}  {rest} }}"
        optimised = run(prepare(model(text, **weights)), "cpu", x=normal(*shape))
        with monkeypatch.context() as patch:
            patch.setattr(optimiser, "optimise", lambda graph: None)
            written = run(prepare(model(text, **weights)), "cpu", x=normal(*shape))
        for ours, theirs in zip(optimised, written, strict=True):
            assert ours.shape == theirs.shape, text
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=text)


def test_a_batch_norm_is_folded_after_a_reshape_to_a_computed_matrix(device):
    text = f"""(float[N, 3, 1] x) => (float[N, 4] y) {{
        s = Shape(x)  n = Gather(s, first)  u = Unsqueeze(n, axes)  to = Concat<axis = 0>(u, rest)
        r = Reshape(x, to)  p = Gemm(r, w)  y = {NORM}
    }}"""
    proto = model(text, first=0, axes=[0], rest=[-1], w=normal(3, 4), **statistics(4))
    assert check(device, proto, None, x=normal(2, 3, 1)).ops[-1] == "Gemm"


PICKED = {
    "ids": ("g = Gather(ids, i)  c = Cast<to = 7>(g)  y = Cast<to = 1>(c)", 0),
    "elements": ("y = GatherElements(fine, i)", 0),
    "a choice": ("c = Cast<to = 9>(i)  y = Where(c, fine, mask)", 0),
    "small values": ("g = Gather(fine, i)  y = Mul(g, fine)", 0),
    "a mask": ("g = Gather(mask, i)  s = Softmax(g)  y = MatMul(s, eye)", 0.01),
    "a large table that is an output": ("y = Gather(large, i)", 0),
    "one that is also compared": (
        "g = Gather(large, i)  p = MatMul(g, eye)  e = Equal(g, fine)  y = Where(e, g, p)",
        0,
    ),
    "angles": ("g = Gather(ids, i)  p = MatMul(g, eye)  q = Add(p, p)  y = Sin(q)", 1e-5),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("case", PICKED)
def test_mixed_precision_does_not_round_values_gathered_from_constants(device, dtype, case):
    body, tolerance = PICKED[case]
    tables = {"ids": [2049, 4097, 50001], "fine": [257, 0.1, 1000.25], "mask": [0, -1e9, 0]}
    tables |= {"large": np.resize(tables["fine"], 1 << 16), "eye": np.eye(3)}
    tables = {name: np.float32(values) for name, values in tables.items()}
    proto = model(f"(int64[3] i) => (float[3] y) {{ {body} }}", **tables)
    check(device, proto, None, dtype, tolerance, i=np.arange(3))


@pytest.mark.parametrize(("rows", "scale", "width"), [(8192, 1, 2), (10, 1, 4), (8192, 1e5, 4)])
def test_a_large_table_that_fits_and_leads_to_a_matmul_is_narrowed(device, rows, scale, width):
    text = """(int64[N, 2] ids) => (float[N, 8] y) {
        e = Gather(table, ids)  s = ReduceSum<keepdims = 0>(e, axes)
        n = LayerNormalization(s, ones)  y = MatMul(n, w)
    }"""
    weights = {"table": normal(rows, 8) * scale, "ones": np.ones(8, "f4"), "w": normal(8, 8)}
    proto = model(text, axes=[1], **weights)
    loaded = check(device, proto, None, "float16", 0.02, ids=np.array([[0, 9], [3, 4]]))
    assert loaded.nbytes == rows * 8 * width + 8 * 4 + 64 * 2
