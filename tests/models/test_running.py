"""`model.run`: its inputs, its refusals, its cache, and the one version that it sees."""

import gc
import math
import pickle
import threading
import weakref

import grpc
import numpy as np
import onnx
import pytest

import hotrows
import hotrows_server
from hotrows import InvalidRequest, KeyNotFound, Lookup, NotFound, Pool, Stack
from hotrows._plan import plan_read
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from hotrows_server.dense import nn
from hotrows_server.models import program, runner
from support import T, make, metric, need_gpu, same_bits, scrape

RANDOM = np.random.default_rng(0)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')


SCORER = parsed("""
    (float[batch, 2] dense, float[batch, ops, 2] sparse)
    => (float[batch] score, float[batch, 2] sum)
    <int64[1] one = {1}> {
        sum = ReduceSum <keepdims = 0> (sparse, one)
        product = Mul(dense, sum)
        score = ReduceSum <keepdims = 0> (product, one)
    }""")
DOUBLER = parsed("(float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")


def joiner(first, second):
    return parsed(f"""(float[{first}, 2] user, float[{second}, 2] item) => (float[?, 4] y)
        {{ y = Concat <axis = 1> (user, item) }}""")


def runner_of(db):
    return db._body._transport.store.runner


def test_it_takes_arrays_and_read_ops_and_gives_their_version(db):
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


def test_a_batch_of_one_is_repeated(db):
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


def test_a_replay_sees_new_values_and_leaves_earlier_results_alone(local):
    table, model = make(local), local.load_model("m", DOUBLER)
    first = model.run({"x": Lookup("T", [0, 1])})
    version = table.put([2], [[-1, -2]])
    second = model.run({"x": Lookup("T", [2, 3])})
    assert first["y"].tolist() == [[2, 4], [6, 8]] and first["y"].flags.writeable
    assert second["y"].tolist() == [[-2, -4], [14, 16]] and second.version == version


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


def test_bad_inputs_are_refused_by_name_and_hurt_no_later_run(db):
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


def test_values_that_an_input_cannot_hold_are_refused(local):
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


def test_an_index_out_of_range_is_refused_on_a_replay_too(local):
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


def test_too_much_memory_and_too_large_a_reply_are_refused_before_they_are_made(local):
    outer = "(float[n, 1] x) => (float[n, n] y) { y = Gemm <transB = 1> (x, x) }"
    model = local.load_model("m", parsed(outer))
    with pytest.raises(InvalidRequest, match="model 'm': with 'x' of .* over the limit of 1,024"):
        model.run({"x": np.ones((100_000, 1))})
    with pytest.raises(InvalidRequest, match="over the limit of 256 MiB"):
        model.run({"x": np.ones((9000, 1))})
    assert runner_of(local).nbytes == 0


def test_the_cache_is_bounded_and_keeps_the_latest(local, device, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_PROGRAMS", 3)
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    for batch in (1, 2, 3, 1, 4, 1, 2):
        x = RANDOM.standard_normal((batch, 3), np.float32)
        assert same_bits(model.run({"x": x})["y"], x + x)
    replays = {"graph": 0, "kernels": 0} | {"graph" if device == "cuda" else "kernels": 2}
    assert cache.programs == 3 and cache.runs == {"compiled": 5, **replays}


def test_programs_outlive_the_growth_of_their_memory(local):
    model = local.load_model("m", DOUBLER)
    for batch in (1, 100_000, 1, 400_000, 100_000, 1):
        x = RANDOM.standard_normal((batch, 4), np.float32)
        assert same_bits(model.run({"x": x})["y"], x + x)


def test_buffers_are_used_again_and_freed_with_the_model(local):
    model = local.load_model("m", nn.Sequential(*[nn.Tanh(), nn.Sigmoid()] * 20))
    expected = x = RANDOM.standard_normal((512, 512), np.float32)
    for _ in range(20):
        expected = 1 / (1 + np.exp(-np.tanh(expected)))
    np.testing.assert_allclose(model.run({"input": x})["output"], expected, atol=1e-6)
    assert 0 < runner_of(local).nbytes <= 3 * x.nbytes
    held = weakref.ref(local._body._transport.store.catalog.models["m"])
    local.drop_model("m")
    gc.collect()
    assert runner_of(local).nbytes == 0 and held() is None


def test_threads_share_models_and_dense_ops(local, threads):
    make(local)
    weight = RANDOM.integers(-3, 3, (64, 2)).astype(np.float32)
    model = local.load_model("m", nn.Sequential(nn.Linear(weight), nn.ReLU()))

    def work(thread):
        for turn in range(20):
            ids = np.arange(1 + thread * 5 + turn % 5) % 4
            expected = np.float32(T)[ids] @ weight.T
            assert (model.run({"input": Lookup("T", ids)})["output"] == expected.clip(0)).all()
            assert (local.compute("MatMul", Lookup("T", ids), weight.T) == expected).all()

    list(threads.map(work, range(6)))


def test_a_run_never_mixes_two_releases(local, threads):
    def publish(number):
        # The model undoes its own release's rows alone, and is refused by those of most others.
        dim = 1 + number // 2 % 2
        with local.publish(f"r{number}") as draft:
            draft.load("t", np.full((1, dim), 2.0**number, np.float32))
            draft.load_model("m", nn.Sequential(nn.Linear([[2.0**-number / dim] * dim])))

    def watch():
        versions = []
        while not stop.is_set() or not versions:
            out = model.run({"input": Lookup("t", [0])})
            assert out["output"].item() == 1
            versions.append(out.version)
        assert versions == sorted(versions)

    publish(0)
    model, stop = local.model("m"), threading.Event()
    watchers = [threads.submit(watch) for _ in range(2)]
    try:
        for number in range(1, 25):
            publish(number)
            if number % 3 == 0:
                local.rollback(f"r{number}")
    finally:
        stop.set()
    for watcher in watchers:
        watcher.result()


def test_a_switch_between_finding_the_model_and_its_reads_starts_the_run_over(local):
    make(local, [[1.0]], "t")
    model, cache = local.load_model("m", nn.Sequential(nn.Linear([[1.0]]))), runner_of(local)
    catalog, find = local._body._transport.store.catalog, cache._find
    old = [catalog.model("m")]
    with local.publish("r") as draft:
        draft.load("t", np.float32([[4]]))
        draft.load_model("m", nn.Sequential(nn.Linear([[0.25]])))
    cache._find = lambda name: old.pop() if old else find(name)
    assert model.run({"input": Lookup("t", [0])})["output"].item() == 1


def test_compute_takes_a_stack(db):
    make(db)
    stack = Stack([Lookup("T", [0, 1]), Pool("T", [[0, 1]])])
    assert db.compute("Neg", stack).tolist() == [[[-1, -2], [-4, -6]], [[-3, -4], [-4, -6]]]


def test_a_handle_describes_its_model_and_can_be_pickled(remote):
    model = pickle.loads(pickle.dumps(remote.load_model("m", SCORER)))
    info = model.info()
    assert (model.name, info.name, info.dtype) == ("m", "m", None)
    assert info.inputs["sparse"] == ("float32", ("batch", "ops", 2))
    assert list(info.outputs) == ["score", "sum"] and info.ops == {"Mul": 1, "ReduceSum": 2}


def test_a_client_of_the_generated_stubs_runs_a_model(server, remote):
    make(remote)
    remote.load_model("m", SCORER)
    ops = [{"lookup": {"table": "T", "ids": {"ints": ids}}} for ids in ([0, 1], [3])]
    inputs = {
        "dense": {"array": {"shape": [1, 2], "floats": [1, 0]}},
        "sparse": {"stack": {"ops": ops}},
    }
    request = pb.RunModelRequest(model="m", inputs=inputs)
    with grpc.insecure_channel(server.address) as channel:
        reply = HotrowsStub(channel).RunModel(request, timeout=30)
        with pytest.raises(grpc.RpcError, match="names an input twice"):
            raw = channel.unary_unary("/hotrows.v1.Hotrows/RunModel")
            raw(request.SerializeToString() * 2, timeout=30)
    assert reply.names == ["score", "sum"] and reply.version == remote._status().version
    assert np.frombuffer(reply.outputs[0].data, np.float32).tolist() == [8, 10]


def test_metrics_follow_the_models_that_exist(server, remote, device):
    how = "graph" if device == "cuda" else "kernels"
    before = metric(server, "hotrows_model_runs_total", how=how)
    model = remote.load_model("counted", nn.Sequential(nn.Linear(np.float32(T))))
    for _ in range(3):
        model.run({"input": T})
    assert metric(server, "hotrows_model_seconds_count", model="counted") == 3
    assert metric(server, "hotrows_model_runs_total", how=how) == before + 2
    assert metric(server, "hotrows_model_bytes", model="counted") == 32
    assert metric(server, "hotrows_model_cache_shapes") == 1
    remote.drop_model("counted")
    assert not [sample for sample in scrape(server) if "model" in sample.labels]
    assert metric(server, "hotrows_model_cache_bytes") == 0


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


@pytest.mark.parametrize("which", ["server", "crewed"])
def test_runs_share_a_stream_with_reads_and_a_refusal_is_counted_once(request, device, which):
    server = request.getfixturevalue(which)
    good = {"model": "m", "inputs": {"x": {"lookup": {"table": "T", "ids": {"ints": [1]}}}}}
    requests = [
        pb.StreamRequest(id=1, run_model=good),
        pb.StreamRequest(id=2, run_model={"model": "gone"}),
        pb.StreamRequest(id=3, run_model=good, timeout=-1),
        pb.StreamRequest(id=4, read={}),
        pb.StreamRequest(id=2**64 - 1, run_model=good, timeout=30),
    ]
    with hotrows.connect(server.address) as db, grpc.insecure_channel(server.address) as channel:
        make(db)
        db.load_model("m", DOUBLER)
        before = metric(server, "hotrows_errors_total", error="NotFound")
        replies = {r.id: r for r in HotrowsStub(channel).Stream(iter(requests), timeout=30)}
    for number in (1, 2**64 - 1):
        assert np.frombuffer(replies[number].run_model.outputs[0].data, "f").tolist() == [6, 8]
    assert [replies[n].error.name for n in (2, 3, 4)] == ["NotFound", "InvalidRequest", ""]
    assert metric(server, "hotrows_errors_total", error="NotFound") == before + 1


def test_a_quick_run_never_waits_or_compiles(local):
    local.load_model("m", DOUBLER)
    cache, given = runner_of(local), {"x": np.float32(T)}

    def quickly():
        return cache.run("m", given, None, math.inf, if_quick=True)[0]["y"]

    with pytest.raises(runner.Slow):
        quickly()
    cache.run("m", given, None, math.inf)
    (compiled,) = cache._programs.values()
    compiled._last_seconds = 1
    with pytest.raises(runner.Slow):
        quickly()
    compiled._last_seconds = 0
    with cache._turn:
        with pytest.raises(runner.Slow):
            quickly()
        with pytest.raises(hotrows.Timeout):
            local.model("m").run(given, timeout=0.01)
    assert same_bits(quickly(), 2 * given["x"])


def test_kernels_that_overlap_the_reads_give_the_same_result(local):
    text = """(float[n, 2] x, float[n, 2] rows) => (float[n, 2] y)
        { a = Neg(x)  b = Abs(a)  c = Mul(b, b)  d = Add(c, a)  y = Sub(d, rows) }"""
    table = local.create_table("T", dim=2, init=hotrows.Normal(std=1))
    model = local.load_model("m", parsed(text))
    for turn in range(4):
        ids, x = RANDOM.integers(99, size=50_000), RANDOM.integers(-9, 9, (50_000, 2))
        y = model.run({"x": x, "rows": Lookup("T", ids, missing="skip" if turn else "init")})["y"]
        assert same_bits(y, np.float32(x * x - x) - (0 if turn else table.lookup(ids).rows))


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


@pytest.mark.parametrize("settings", [{}, {"num_rows": 4}, {"num_rows": 4, "placement": "host"}])
def test_ragged_bags_are_one_shape_but_many_ids_are_no_quick_run(local, settings):
    local.create_table("T", dim=2, **settings).put([1], [[1, 2]])
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    for n in range(1, 9):
        pool = Pool("T", [[1] * n + [0, 9]], padding_id=0, missing="skip")
        assert model.run({"x": pool})["y"].tolist() == [[2 * n, 4 * n]]
    assert cache.runs["compiled"] == 1
    (compiled,) = cache._programs.values()
    compiled._last_seconds = 1e-4
    many = plan_read(Pool("T", [[1] * 1000]), np.asarray)
    _, reads, _ = local._body._transport._checked([many], math.inf)
    with pytest.raises(runner.Slow):
        cache.run("m", {"x": 0}, reads, math.inf, if_quick=True)


def test_dropping_a_model_does_not_wait_for_a_run(local):
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    local.load_model("other", DOUBLER).run({"x": T})
    find = cache._find

    def drop_meanwhile(name):
        if "other" in local.models():
            local.drop_model("other")
        return find(name)

    cache._find = drop_meanwhile
    assert model.run({"x": [[1]]})["y"].item() == 2
    assert cache.programs == 0


@pytest.mark.parametrize("ids", [4, 40_000])
def test_reads_never_fill_arrays_that_were_made_for_a_table_since_replaced(local, ids):
    make(local)
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    find, wider = cache._find, [np.ones((4, 64), np.float32)]

    def replace_meanwhile(name):
        if wider:
            local.load("T", wider.pop(), replace=True)
        return find(name)

    cache._find = replace_meanwhile
    y = model.run({"x": Lookup("T", np.arange(ids) % 4)})["y"]
    assert y.shape == (ids, 64) and (y == 2).all()
    with pytest.raises(InvalidRequest, match="table 'T': lengths add up to 1,"):
        model.run({"x": Pool("T", np.zeros(ids, int), lengths=[1])})
    with pytest.raises(InvalidRequest, match="table 'T': ids of shape"):
        model.run({"x": Pool("T", np.zeros(ids, int))})


@pytest.mark.parametrize("kernel", ["Linear", "Conv", "Tanh"])
def test_a_capture_that_another_library_spoils_leaves_the_kernels_to_run(
    monkeypatch, threads, kernel
):
    need_gpu()
    runtime = pytest.importorskip("cupy").cuda.runtime
    call_kernels, spoilt = program._Stage._call_kernels, []

    def spoil_once(stage):
        if not spoilt:
            spoilt.append(threads.submit(runtime.deviceSynchronize).exception())
        call_kernels(stage)

    monkeypatch.setattr(program._Stage, "_call_kernels", spoil_once)
    weights = {"Linear": [(4, 4)], "Conv": [(4, 4, 3, 3)], "Tanh": []}[kernel]
    layers = nn.Sequential(getattr(nn, kernel)(*(np.ones(each, np.float32) for each in weights)))
    with hotrows_server.open(device="cuda") as db:
        model = db.load_model("m", layers)
        for batch in (1, 1, 2, 2):
            x = RANDOM.standard_normal((batch, 4, 4, 4), np.float32)
            y = model.run({"input": x})["output"]
            np.testing.assert_allclose(y, layers(x).numpy(), atol=1e-5)
        assert spoilt[0] and runner_of(db).runs == {"compiled": 2, "kernels": 1, "graph": 1}
