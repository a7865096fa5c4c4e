"""These tests check that dense work stops once its request is no longer wanted.

Most of the work here would take minutes or hours, so a test ends only if the work stops.
"""

import contextlib
import math
import time

import numpy as np
import pytest
from long_work_support import (
    LARGE,
    ONE,
    client_of,
    server_without_limits,
    set_limits,
    squarer,
    start_endless_run,
)
from run_support import DOUBLER, runner_of

import hotrows
from hotrows import InvalidRequest, Timeout
from hotrows_server import _native, dense
from hotrows_server._models import compute, slicing
from hotrows_server._models.run import program, runner
from hotrows_server.dense import nn
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from support import metric, until


@contextlib.contextmanager
def cancelled_after(seconds):
    _native.cancel_after(seconds)
    try:
        yield
    finally:
        _native.cancel_after(math.inf)


@pytest.fixture
def unlimited(device):
    with server_without_limits(device) as server:
        yield server


def assert_free_for_others(server):
    with hotrows.connect(server.address, timeout=10) as db:
        assert (db.compute("Neg", LARGE) == -1).all()
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)


@pytest.mark.parametrize("kernel", ["map", "reduce", "matmul"])
def test_one_cpu_kernel_stops_part_way(kernel):
    x, out = dense.array(ONE, device="cpu"), dense.array(ONE, device="cpu")
    row, kernels = x.broadcast_to(1, 1, 2**50), x._backend.kernels
    calls = {
        "map": (MapOp.exp, out.broadcast_to(row.shape)._view, row._view),
        "reduce": (ReduceOp.sum, out[None]._view, row._view),
        "matmul": (out[None]._view, row._view, row.permute(0, 2, 1)._view, None, 0, False),
    }
    with cancelled_after(0.05), pytest.raises(Timeout, match="ran out while it ran"):
        getattr(kernels, kernel)(*calls[kernel])


def test_a_deadline_applies_only_to_its_own_thread(threads):
    x = dense.array(ONE, device="cpu")
    with cancelled_after(0):
        assert threads.submit(lambda: (-x).item()).result() == -1
        with pytest.raises(Timeout):
            x.copy()


@pytest.mark.parametrize("op", ["Conv", "MaxPool"])
def test_an_op_in_process_stops_at_its_deadline(local, op):
    set_limits(local, values=2**60, multiply_adds=2**60)
    image = np.ones((1, 1, 4096, 4096), np.float32)
    inputs, attributes = {
        "Conv": ([image, image[..., :300, :300]], {}),
        "MaxPool": ([image], {"kernel_shape": [2000, 2000]}),
    }[op]
    with pytest.raises(Timeout):
        local.compute(op, *inputs, **attributes, timeout=0.3)
    assert local.compute("Neg", ONE) == -1
    assert (-dense.array(ONE, device="cpu")).item() == -1  # The deadline has left the thread.


def test_a_run_in_process_stops_at_its_deadline(local):
    set_limits(local, values=2**60, multiply_adds=2**60)
    with pytest.raises(Timeout, match="while it ran"):
        local.load_model("endless", squarer(500)).run({"x": ONE}, timeout=1)
    assert local.load_model("m", DOUBLER).run({"x": ONE})["y"] == 2


@pytest.mark.parametrize("kind", ["grpc", "lane"])
def test_a_run_on_a_server_stops_at_its_deadline(unlimited, kind):
    with client_of(unlimited, kind) as db:
        with pytest.raises(Timeout):
            db.model("endless").run({"x": ONE}, timeout=1)
        assert_free_for_others(unlimited)


@pytest.mark.parametrize("kind", ["grpc", "lane"])
def test_a_run_stops_when_its_caller_goes(unlimited, threads, kind):
    with client_of(unlimited, kind) as db:
        answer = start_endless_run(unlimited, db, threads)
    assert isinstance(answer.exception(), hotrows.Error)
    assert_free_for_others(unlimited)


@pytest.mark.parametrize("kind", ["grpc", "lane"])
def test_a_run_stops_at_the_end_of_a_drain(unlimited, threads, kind):
    with client_of(unlimited, kind) as db:
        start_endless_run(unlimited, db, threads)
        unlimited.process.terminate()
        assert unlimited.process.wait(10) == 0


def test_a_replay_stops_between_slices_and_can_run_again(local, monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 3 * slicing._LAUNCH_WORK)
    model = local.load_model("m", nn.Sequential(*[nn.Tanh(), nn.Sigmoid()] * 10))
    expected = model.run({"input": ONE})["output"]
    launch, launched = program._Stage.launch, []

    def launch_and_cancel(stage):
        launch(stage)
        launched.append(stage)
        _native.cancel_after(0)

    with monkeypatch.context() as patch, pytest.raises(Timeout, match="while it ran"):
        patch.setattr(program._Stage, "launch", launch_and_cancel)
        model.run({"input": 2 * ONE})
    assert len(launched) == 1
    assert model.run({"input": ONE})["output"] == expected
    assert runner_of(local).runs["compiled"] == 1


@pytest.mark.parametrize("step", ["_choose_bindings", "KernelRecorder", "_stages"])
def test_a_compilation_stops_at_any_step_and_caches_nothing(local, monkeypatch, step):
    model, original = local.load_model("m", DOUBLER), getattr(program, step)

    def cancel_first(*args):
        _native.cancel_after(0)
        return original(*args)

    with monkeypatch.context() as patch, pytest.raises(Timeout, match="while it ran"):
        patch.setattr(program, step, cancel_first)
        model.run({"x": ONE})
    assert runner_of(local).programs == 0
    assert model.run({"x": ONE})["y"] == 2


def test_a_compilation_longer_than_every_timeout_finishes_on_its_second_try(local, monkeypatch):
    model, choose_bindings = local.load_model("m", DOUBLER), program._choose_bindings

    def outlast_the_timeout(*args):
        time.sleep(0.6)
        return choose_bindings(*args)

    monkeypatch.setattr(program, "_choose_bindings", outlast_the_timeout)
    monkeypatch.setattr(runner, "_RETRY_GRACE_SECONDS", 60)
    for programs in (0, 1):
        with contextlib.suppress(Timeout):
            model.run({"x": ONE}, timeout=0.5)
        assert runner_of(local).programs == programs
    assert model.run({"x": ONE})["y"] == 2


def test_a_model_over_the_limit_of_work_is_refused_before_it_compiles(local, device):
    limit = (compute._CPU_LIMITS if device == "cpu" else compute._GPU_LIMITS)[1]
    with pytest.raises(InvalidRequest, match=f"multiply-adds or more, over the limit of {limit:,}"):
        local.load_model("m", squarer(20, 4096)).run({"x": ONE})
    assert runner_of(local).nbytes == 0


def test_a_model_over_the_limit_of_kernels_is_refused(local):
    assert runner_of(local)._compute.limits.kernels == 2**18
    set_limits(local, kernels=10)
    with pytest.raises(InvalidRequest, match="11 kernels or more, over the limit of 10"):
        local.load_model("m", squarer(20, 2)).run({"x": ONE})
