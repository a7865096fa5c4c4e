"""These tests check compiled programs: their cache, their memory and their replay."""

import gc
import weakref

import numpy as np
import pytest
from run_support import DOUBLER, RANDOM, parsed, runner_of

import hotrows
import hotrows_server
from hotrows import Lookup, Pool
from hotrows_server._models.run import program
from hotrows_server.dense import nn
from support import T, make, need_gpu, same_bits


def test_a_replay_sees_new_values_and_leaves_earlier_results_alone(local):
    table, model = make(local), local.load_model("m", DOUBLER)
    first = model.run({"x": Lookup("T", [0, 1])})
    version = table.put([2], [[-1, -2]])
    second = model.run({"x": Lookup("T", [2, 3])})
    assert first["y"].tolist() == [[2, 4], [6, 8]] and first["y"].flags.writeable
    assert second["y"].tolist() == [[-2, -4], [14, 16]] and second.version == version


def test_the_cache_is_bounded_and_keeps_the_latest(local, device, monkeypatch):
    monkeypatch.setattr("hotrows_server._models.run.cache._MAX_PROGRAMS", 3)
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    for batch in (1, 2, 3, 1, 4, 1, 2):
        x = RANDOM.standard_normal((batch, 3), np.float32)
        assert same_bits(model.run({"x": x})["y"], x + x)
    replays = {"graph": 0, "kernels": 0} | {"graph" if device == "cuda" else "kernels": 2}
    assert cache.programs == 3 and cache.runs == {"compiled": 5, **replays}


def test_runs_stay_correct_when_the_arenas_grow(local):
    model = local.load_model("m", DOUBLER)
    for batch in (1, 100_000, 1, 400_000, 100_000, 1):
        x = RANDOM.standard_normal((batch, 4), np.float32)
        assert same_bits(model.run({"x": x})["y"], x + x)


def test_buffers_are_reused_and_freed_with_the_model(local):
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


def test_a_run_waits_for_another_only_until_its_deadline(local):
    model, given = local.load_model("m", DOUBLER), {"x": np.float32(T)}
    with runner_of(local)._short.lock, pytest.raises(hotrows.Timeout):
        model.run(given, timeout=0.01)
    assert same_bits(model.run(given)["y"], 2 * given["x"])


def test_kernels_that_overlap_the_reads_give_the_same_result(local):
    text = """(float[n, 2] x, float[n, 2] rows) => (float[n, 2] y)
        { a = Neg(x)  b = Abs(a)  c = Mul(b, b)  d = Add(c, a)  y = Sub(d, rows) }"""
    table = local.create_table("T", dim=2, init=hotrows.Normal(std=1))
    model = local.load_model("m", parsed(text))
    for turn in range(4):
        ids, x = RANDOM.integers(99, size=50_000), RANDOM.integers(-9, 9, (50_000, 2))
        y = model.run({"x": x, "rows": Lookup("T", ids, missing="skip" if turn else "init")})["y"]
        assert same_bits(y, np.float32(x * x - x) - (0 if turn else table.lookup(ids).rows))


@pytest.mark.parametrize("settings", [{}, {"num_rows": 4}, {"num_rows": 4, "placement": "host"}])
def test_ragged_bags_are_one_shape(local, settings):
    local.create_table("T", dim=2, **settings).put([1], [[1, 2]])
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    for n in range(1, 9):
        pool = Pool("T", [[1] * n + [0, 9]], padding_id=0, missing="skip")
        assert model.run({"x": pool})["y"].tolist() == [[2 * n, 4 * n]]
    assert cache.runs["compiled"] == 1


@pytest.mark.parametrize("kernel", ["Linear", "Conv", "Tanh"])
def test_a_capture_that_another_library_invalidates_falls_back_to_kernel_calls(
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
