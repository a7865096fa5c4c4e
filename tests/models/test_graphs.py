"""These tests read and evaluate graphs, and check that those that cannot run are rejected."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from graph_support import evaluate, launches, model, prepare, reference, run
from onnx import TensorProto, helper

from hotrows import InvalidRequest
from hotrows._wire import protocol
from hotrows_server._models.graph import Port
from hotrows_server._models.load import parsing
from hotrows_server._models.load.pipeline import PreparedModel
from hotrows_server.dense._array import empty
from hotrows_server.dense._backends import Backend, backend_of
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits
from support import QUICK

X_TO_Y = "(float[N, 2] x) => (float[N, 2] y)"
FUNCTION = '<domain: "local", opset_import: ["": 20, "local": 1]>'
W = np.float32([1, 2])


def simple(body, opset=20, after="", **weights):
    return model(f"{X_TO_Y} {{ {body} }} {after}", opset, **weights)


def error_message(proto):
    with pytest.raises(InvalidRequest) as caught:
        PreparedModel(proto if isinstance(proto, bytes) else proto.SerializeToString())
    assert len(str(caught.value)) < 4000
    return str(caught.value)


def test_ports_match_the_file_except_weights_listed_as_inputs():
    text = "(float[N, ?, 2] x, float[2] w, int32[] any, bool one) => (float[N, ?, 2] y)"
    loaded = prepare(model(text + "{ y = Add(x, w) }", w=W))
    assert loaded.inputs == (
        Port("x", np.dtype("float32"), ("N", None, 2)),
        Port("any", np.dtype("int32"), None),
        Port("one", np.dtype(bool), ()),
    )
    assert loaded.outputs == (Port("y", np.dtype("float32"), ("N", None, 2)),)


def test_softmax_is_rejected_at_opset_11_and_runs_at_13(device):
    text = "(float[1, 2, 4] x) => (float[1, 2, 4] y) { r = Not(t)  y = Softmax(x) }"
    assert "cannot run: Softmax (opset 11);" in error_message(model(text, 11, t=True))
    (y,) = run(prepare(model(text, 13, t=True)), device, x=np.zeros((1, 2, 4), np.float32))
    assert (y == 0.25).all()


def test_every_unsupported_op_is_named_once():
    body = """a = Sinh(x)  b = Sinh(a)  c = com.acme.Fused(b)  d = Gelu(c)  e = local.F(d)
        y = If(e) <then_branch = t () => (float[] o) { o = Cosh(x) },
                   else_branch = f () => (float[] o) { o = Relu(x) }>"""
    functions = f"{FUNCTION} F (a) => (b) {{ b = Det(a) }} {FUNCTION} G (a) => (b) {{ b = Tan(a) }}"
    message = error_message(simple(body, 17, functions))
    assert "run: Cosh, Det, Fused (domain 'com.acme'), Gelu (opset 17), If, Sinh;" in message
    assert "Relu (opset 99)" in error_message(simple("y = Relu(x)", 99))


def test_an_error_stays_short_whatever_the_names():
    proto = simple("y = Relu(x)")
    proto.graph.node.extend(helper.make_node(f"\n{at}" * 999, [], []) for at in range(500))
    assert "more; " in error_message(proto) and "\n" not in error_message(proto)
    proto = simple("y = Relu(x)")
    proto.graph.node[0].name = proto.graph.node[0].input[0] = "é" * 99_999
    assert "is read before anything makes it" in error_message(proto)


@pytest.mark.parametrize("where", ["weight", "constant", "subgraph", "function", "sparse"])
def test_external_data_is_never_read(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx.data").write_bytes(W.tobytes())
    tensor = TensorProto(name="w", data_type=1, dims=[2], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="m.onnx.data")
    proto, constant = simple("y = Relu(x)"), helper.make_node("Constant", [], ["w"], value=tensor)
    if where == "weight":
        proto.graph.initializer.append(tensor)
    elif where == "constant":
        proto.graph.node.append(constant)
    elif where == "subgraph":
        branch = helper.make_graph([], "branch", [], [], [tensor])
        proto.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=branch))
    elif where == "function":
        proto.functions.add().node.append(constant)
    else:
        proto.graph.sparse_initializer.add(values=tensor)
    assert "tensor 'w' has its values in another file, 'm.onnx.data'" in error_message(proto)


def with_weight(**fields):
    proto = simple("y = Add(x, w)")
    proto.graph.initializer.add(**{"name": "w", "data_type": 1, "dims": [2], **fields})
    return proto


def doubling(depth):
    return (
        "".join(
            f"{FUNCTION} F{at} (a) => (c) {{ b = local.F{at + 1}(a)  c = local.F{at + 1}(b) }}"
            for at in range(depth)
        )
        + f"{FUNCTION} F{depth} (a) => (b) {{ b = Neg(a) }}"
    )


POOL = "(float[1, 1, 4] x) => (int64[1, 1, 3] i) { y, i = MaxPool<kernel_shape = [2]>(x) }"
MISTAKES = {
    "it has no graph": lambda: b"",
    "not an ONNX file": lambda: b"PK\x03\x04 a checkpoint",
    "damaged or cut short": lambda: simple("y = Add(x, w)", w=W).SerializeToString()[:-30],
    "is damaged": lambda: simple("y = Relu(x)").SerializeToString().replace(b"Relu", b"R\xffl\xfe"),
    "node 0, 'b' is read before anything": lambda: simple("a = Neg(b)  b = Neg(a)  y = Neg(x)"),
    "output 'y', 'y' is read before": lambda: simple("z = Neg(x)"),
    "the name 'x' is given to two values": lambda: simple("x = Neg(x)  y = Neg(x)"),
    "node 0, Add takes 2 inputs, not 1": lambda: simple("y = Add(x)"),
    "Relu has no attribute 'alpha'": lambda: simple("y = Relu<alpha = 1.0>(x)"),
    "axis must be an integer, not 1.5": lambda: simple("y = Softmax<axis = 1.5>(x)"),
    "attribute 'axis' is not a number": lambda: simple('y = Softmax<axis = ["a"]>(x)'),
    "Constant needs one attribute": lambda: simple('y = Constant<value_string = "a">()'),
    "Cast: to must be one of": lambda: simple("y = Cast<to = 11>(x)"),
    "it is declared float32, but is bool": lambda: simple("y = IsNaN(x)"),
    "node 0, Add: operands must share a dtype": lambda: simple("y = Add(x, w)", w=[1, 2]),
    "node 0, Softmax: axis 2 is out of range": lambda: simple("y = Softmax<axis = 2>(x)"),
    "node 0, Gather: index 5 at": lambda: simple("g = Gather(w, i)  y = Add(x, g)", w=W, i=5),
    "after calling eval()": lambda: simple("y = Dropout(x, r, t)", r=np.float32(0.5), t=True),
    "'i' is read, but 'MaxPool' gives only 1": lambda: model(POOL),
    "input 'x', its dtype is UINT8": lambda: model("(uint8[2] x) => (uint8[2] x) {}"),
    "call .float() on the model": lambda: model("(double[2] x) => (double[2] x) {}"),
    "ScatterND: reduction must be one of none, add": lambda: simple(
        'y = ScatterND<reduction = "or">(x, i, w)', i=[0], w=W
    ),
    "ScatterND: where it writes depends on the values of input 'i'": lambda: model(
        "(float[N] x, int64[N, 1] i) => (float[N] y) { y = ScatterND(x, i, x) }"
    ),
    "input 'x', it is not declared as a": lambda: model("(seq(float) x) => (float y) {}"),
    "tensor 'w', its dtype is STRING": lambda: with_weight(data_type=8),
    "tensor 'w', its dtype is 999": lambda: with_weight(data_type=999),
    "takes 8 bytes, but its raw_data has 7": lambda: with_weight(raw_data=bytes(7)),
    "shape (2,) has 2 values, not 1": lambda: with_weight(float_data=[1]),
    "has a negative extent": lambda: with_weight(dims=[-1, -2], raw_data=bytes(8)),
    "over the limit of 2^56 values": lambda: with_weight(dims=[0, 2**62, 2**62]),
    "17 axes are over the limit": lambda: with_weight(dims=[1] * 17, raw_data=bytes(4)),
    "function 'F' calls itself": lambda: simple(
        "y = local.F(x)", after=f"{FUNCTION} F (a) => (b) {{ b = local.F(a) }}"
    ),
    "over the limit of 20,000 nodes": lambda: simple("y = local.F0(x)", after=doubling(30)),
    "NonZero: the shape of its result depends on the values of input 'x'": lambda: model(
        "(float[N] x) => (int64[1, ?] y) { r = Relu(x)  y = NonZero(r) }"
    ),
    "Range: 1,000,000,000,000 values are over its limit": lambda: model(
        "() => (int64[?] y) { y = Range(a, b, c) }", a=0, b=10**12, c=1
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_model_gives_a_clear_error_at_load(message):
    assert message in error_message(MISTAKES[message]())


def test_a_files_size_and_fields_are_bounded_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(parsing, "_MAX_FIELDS", 1000)
    proto = simple("y = Relu(x)")
    proto.graph.value_info.extend([onnx.ValueInfoProto()] * 1000)
    assert "over the limit of 1,000 fields" in error_message(proto)
    monkeypatch.setattr(protocol, "MAX_MODEL_BYTES", 1000)
    assert "bytes, over the limit" in error_message(proto)


HUGE = {
    "a sum of a vast fill": "v = ConstantOfShape(vast)  s = ReduceSum(v)",
    "a vast table": "v = Tile(one, vast)  s = ReduceSum(v)",
    "a vast product": "v = Expand(one, square)  p = MatMul(v, v)  s = ReduceSum(p)",
    "a vast mask": "v = Expand(one, tall)  t = Trilu(v)  s = ReduceSum(t)",
    "doubling": "d0 = Identity(one)"
    + "".join(f" d{at + 1} = Concat<axis = 0>(d{at}, d{at})" for at in range(40))
    + " s = ReduceSum(d40)",
}


@pytest.mark.parametrize("case", HUGE)
def test_a_tiny_file_cannot_make_loading_take_much_memory(case):
    shapes = {"vast": [2**20, 2**20], "square": [3000, 3000], "tall": [2**26, 1]}
    proto = simple(f"{HUGE[case]}  y = Add(x, s)", one=np.float32([[1]]), **shapes)
    tracemalloc.start()
    try:
        loaded = prepare(proto)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert "ReduceSum" in loaded.ops and loaded.nbytes <= 64 << 20
    dry = Backend("dry", DryRunDevice(DryRunLimits(1 << 28, 1 << 30, 1 << 30)))
    with pytest.raises(InvalidRequest, match=r"node \d+, \w+: .* over the limit"):
        loaded.upload(dry).with_backend(dry).evaluate({"x": empty(dry, (1, 2), W.dtype)})


def test_work_on_shapes_is_bounded(device):
    text = """(float[N] x) => (float[?] y) {
        n = Shape(x)  both = Concat<axis = 0>(n, n)  ones = Expand(one, both)
        count = ReduceMax<keepdims = 0>(ones)  y = Expand(x, count)
    }"""
    loaded, backend = prepare(model(text, one=1)), backend_of(device)
    evaluator = loaded.upload(backend)
    assert evaluate(loaded, evaluator, backend, {"x": W})[0].tolist() == [1, 2]
    with pytest.raises(InvalidRequest, match="node 2, Expand: .* work on shapes .* over the limit"):
        evaluate(loaded, evaluator, backend, {"x": np.zeros(10_000, np.float32)})


def test_a_large_fill_of_a_dynamic_shape_stays_a_view(device):
    text = """(float[N] x) => (float y) {
        n = Shape(x)  both = Concat<axis = 0>(n, n)
        ones = ConstantOfShape<value = float[1] {1}>(both)  y = ReduceMax<keepdims = 0>(ones)
    }"""
    ((kernel, (_, _, values)),) = launches(prepare(model(text)), device, x=np.zeros(4200, "f4"))
    assert (kernel, values[3], values[4]) == ("reduce", (4200, 4200), (0, 0))


def test_damage_anywhere_is_rejected_or_harmless():
    body = """s = Shape(x)  r = Reshape(x, s)  a, b = Split<axis = 1, num_outputs = 2>(r)
        c = Concat<axis = 1>(b, a)  p = Gemm<transB = 1>(c, m, w)  g = Gather<axis = 1>(p, i)
        k = Constant<value = float[1] {3}>()  q = Mul(g, k)  y = local.F<slope = 0.5>(q)"""
    function = f"{FUNCTION} F <slope> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"
    proto = simple(body, after=function, w=W, m=np.eye(2, dtype="f4"), i=[1, 0])
    whole, rng, loaded = proto.SerializeToString(), np.random.default_rng(0), []
    for _ in range(1000 if QUICK else 10_000):
        damaged = bytearray(whole)
        at = rng.integers(len(whole))
        damaged[at] = rng.choice([rng.integers(256), rng.integers(20), damaged[at] ^ 1])
        try:
            loaded.append(PreparedModel(bytes(damaged)) is not None)
        except InvalidRequest:
            loaded.append(False)
    assert any(loaded) and not all(loaded)


def test_functions_are_inlined_with_their_attributes(device):
    functions = f"""
        {FUNCTION} Leak <slope: float = 0.5> (a, low) => (b) {{
            y = LeakyRelu<alpha: float = @slope>(a)  b = Clip(y, low)
        }}
        {FUNCTION} Twice <by> (a) => (c) {{
            b = local.Leak<slope: float = @by>(a)  c = local.Leak(b)
        }}"""
    loaded = prepare(simple("y = local.Twice<by = 0.25>(x)", after=functions))
    assert run(loaded, device, x=np.float32([[-8, 3]]))[0].tolist() == [[-1, 3]]


@pytest.mark.parametrize("columns", [1, 2])
def test_the_older_exporters_squeeze_of_an_unknown_extent(device, columns):
    text = """(float[N, M] x) => (float[] y) {
        s = Shape<start = 1>(x)  c = Equal(s, one)
        y = If(c) <
            then_branch = t () => (float[] o) {
                k = Constant<value_ints = [1]>()  o = Squeeze(x, k)
            },
            else_branch = f () => (float[] p) { p = Identity(x) }>
    }"""
    (y,) = run(prepare(model(text, one=[1])), device, x=np.ones((3, columns), np.float32))
    assert y.shape == ((3,) if columns == 1 else (3, 2))


def test_an_input_may_decide_a_shape(device):
    text = """(float[N, 4] x, int64[1] k) => (float[N, ?] y) {
        end = Add(k, one)  y = Slice(x, zero, end, one)
    }"""
    loaded = prepare(model(text, zero=[0], one=[1]))
    assert loaded.host_inputs == {"k"}
    assert run(loaded, device, x=np.float32([[1, 2, 3, 4]]), k=[1])[0].tolist() == [[1, 2]]


def test_probing_at_load_accepts_a_model_that_needs_one_size(device):
    text = "(float[N] x) => (float[7, 11] y) { y = Reshape(x, to) }"
    (y,) = run(prepare(model(text, to=[7, 11])), device, x=np.zeros(77, np.float32))
    assert y.shape == (7, 11)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [3, -4, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_flagged_and_never_dereferenced(device, op, index):
    text = f"(int64[N, 1] ids) => (float[] y) {{ y = {op}(table, ids) }}"
    loaded, backend = prepare(model(text, table=np.float32([[1], [2], [3]]))), backend_of(device)
    evaluator = loaded.upload(backend)
    (y,) = evaluate(loaded, evaluator, backend, {"ids": [[-3], [2]]})
    assert y.ravel().tolist() == [1, 3]
    with pytest.raises(InvalidRequest, match=f"node 0, {op}: an index is out of range for 3 rows"):
        evaluate(loaded, evaluator, backend, {"ids": [[0], [index]]})


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("order", [[1, 2, 0], [2, 0, 1], [2, 1, 0]])
def test_a_gather_reads_a_transposed_array_in_place(device, order, axis):
    text = f"""(float[3, 4, 5] x) => (float[] y) {{
        t = Transpose<perm = {order}>(x)  y = Gather<axis = {axis}>(t, i)
    }}"""
    proto, x = model(text, i=[[0, 2], [-1, 1]]), np.arange(60, dtype="f4").reshape(3, 4, 5)
    np.testing.assert_array_equal(run(prepare(proto), device, x=x), reference(proto, {"x": x}))
    assert [kernel for kernel, _ in launches(prepare(proto), device, x=x)] == ["rows"]


def test_values_are_dropped_after_their_last_use_and_weights_cost_a_dry_run_nothing():
    steps = "".join(f" v{at + 1} = Add(v{at}, w)" for at in range(20))
    text = f"(float[N, 1024] v0) => (float[N, 1024] v20) {{ {steps} }}"
    evaluator = prepare(model(text, w=np.ones((256, 1024), np.float32))).upload(backend_of("cpu"))
    dry = Backend("dry", DryRunDevice(DryRunLimits(3 << 20, 1 << 30, 0)))
    outputs, *_ = evaluator.with_backend(dry).evaluate({"v0": empty(dry, (256, 1024), W.dtype)})
    assert dry.kernels.allocated == outputs[0].nbytes


def test_what_a_run_uploads_stays_counted():
    steps = "".join(f" v{at + 1} = Trilu(v{at})" for at in range(20))
    loaded = prepare(model(f"(float[N, 0] v0) => (float[N, 0] v20) {{ {steps} }}"))
    dry = Backend("dry", DryRunDevice(DryRunLimits(10 << 20, 1 << 30, 0)))
    with pytest.raises(InvalidRequest, match="node 10, Trilu: .* over the limit of 10 MiB"):
        loaded.upload(dry).evaluate({"v0": empty(dry, (1 << 17, 0), W.dtype)})


def test_onnx_is_imported_only_to_read_a_model():
    program = "import sys, hotrows_server._models.load.pipeline; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


NEVER = {
    "MatMul: it cannot take shapes [?, 2] and [3, 2]": ("N, 2", "y = MatMul(x, w)"),
    "Add: it cannot take shapes [?, 3] and [3, 2]": ("N, 3", "r = Relu(x)  y = Add(r, w)"),
    "Gemm: it cannot take shapes [..., 2] and [3, 2]": ("", "p = Gemm(x, w)  y = Gemm(p, w)"),
    "Concat: it cannot take shapes [?, 3] and [3, 2]": ("N, 3", "y = Concat<axis = 0>(x, w)"),
    "MatMul: it cannot take shapes [?, 6] and": ("N, 2, 3", "f = Flatten(x)  y = MatMul(f, w)"),
    "Conv: it cannot take shapes [?, 4, ?] and [3, 2, 1]": (
        "N, 4, T",
        "u = Unsqueeze(w, last)  y = Conv(x, u)",
    ),
}


@pytest.mark.parametrize("message", NEVER)
def test_shapes_that_fit_at_no_size_are_rejected_at_load(message):
    shape, body = NEVER[message]
    text = f"(float[{shape}] x) => (float[] y) {{ {body} }}"
    assert message in error_message(model(text, w=np.ones((3, 2), "f4"), last=[-1]))


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "t = Transpose(w)  y = Add(t, x)"])
def test_shapes_that_fit_at_one_size_are_accepted(device, body):
    proto = model(f"(float[N, M] x) => (float[] y) {{ {body} }}", w=np.ones((7, 5), "f4"))
    x = np.ones((5, 7), "f4")
    np.testing.assert_array_equal(run(prepare(proto), device, x=x), reference(proto, {"x": x}))


def test_a_model_whose_slice_is_empty_at_small_sizes_is_accepted(device):
    text = "(float[N] x) => (float y) { s = Slice(x, start, end)  y = Gather(s, first) }"
    loaded = prepare(model(text, start=[1000], end=[2000], first=0))
    assert run(loaded, device, x=np.arange(1001, dtype="f4"))[0] == 1000


def test_a_loop_or_a_sequence_suggests_an_embedding_bag():
    for body in ("y = Loop(x)", "s = SequenceEmpty()  y = ConcatFromSequence<axis = 0>(s)"):
        message = error_message(simple(body))
        assert "nn.EmbeddingBag" in message and "read it with Pool" in message
    assert "EmbeddingBag" not in error_message(simple("y = Tan(x)"))
