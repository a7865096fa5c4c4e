"""These tests check that short dense ops and model runs pass long ones."""

import contextlib

import numpy as np
import pytest
from long_work_support import (
    LARGE,
    ONE,
    client_of,
    server_without_limits,
    squarer,
    start_endless_run,
)
from run_support import DOUBLER, RANDOM, parsed, runner_of

import hotrows
from hotrows import InvalidRequest, Lookup, Pool, Timeout
from hotrows_server._models.run import program
from hotrows_server._models.short_work import GPU_SHORT_LIMITS, LongRequest, ShortDryRun
from hotrows_server.dense import nn
from hotrows_server.dense._array import empty
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._dry_run import DryRunLimits
from support import make, metric, same_bits, until

REQUESTS = "hotrows_compute_requests"


@pytest.fixture
def unlimited(device):
    with server_without_limits(device) as server:
        yield server


def set_short_limits(db, **limits):
    ops = runner_of(db)._compute
    ops.short_limits = ops.short_limits._replace(**limits)


def programs_of(db):
    """Return how many programs of short runs and of long runs are cached."""
    return len(runner_of(db)._short.programs), len(runner_of(db)._long.programs)


def assert_short_requests_are_answered(db):
    make(db, [[3.0]])
    model = db.load_model("m", DOUBLER)
    for _ in range(3):
        assert db.compute("Neg", Lookup("T", [0]), timeout=20) == -3
        assert model.run({"x": Lookup("T", [0])}, timeout=20)["y"] == 6


@pytest.mark.parametrize("kind", ["grpc", "lane"])
def test_short_requests_of_any_client_pass_a_long_run(unlimited, threads, kind):
    with client_of(unlimited, kind) as db, client_of(unlimited, kind) as other:
        answer = start_endless_run(unlimited, db, threads)
        assert_short_requests_are_answered(other)
        assert db.compute("Neg", ONE, timeout=20) == -1
        assert not answer.done()


def test_short_requests_pass_a_long_op(unlimited, threads):
    image = np.ones((1, 1, 2000, 2000), np.float32)
    with client_of(unlimited, "grpc") as db, client_of(unlimited, "grpc") as other:
        for _ in range(8):  # A GPU needs only seconds for one.
            answer = threads.submit(db.compute, "MaxPool", image, kernel_shape=[1000, 1000])
        until(lambda: metric(unlimited, REQUESTS) >= 7)
        assert_short_requests_are_answered(other)
        assert metric(unlimited, REQUESTS) >= 1 and not (answer.done() and answer.exception())


def test_short_requests_pass_a_long_run_in_process(local, threads, monkeypatch):
    set_short_limits(local, multiply_adds=0)
    model, run = local.load_model("long", squarer(1, 4)), program.Program.run
    passed = []

    def run_short_requests_first(self, given, reads):
        if reads is None:
            passed.append(threads.submit(assert_short_requests_are_answered, local).exception())
        return run(self, given, reads)

    monkeypatch.setattr(program.Program, "run", run_short_requests_first)
    assert model.run({"x": ONE})["y"] == 4
    assert passed == [None] and programs_of(local) == (1, 1)


@pytest.mark.parametrize("kind", ["grpc", "lane"])
def test_a_long_request_waits_for_another_only_until_its_deadline(unlimited, threads, kind):
    with client_of(unlimited, kind) as db, client_of(unlimited, kind) as other:
        start_endless_run(unlimited, db, threads)
        with pytest.raises(Timeout):
            other.compute("Neg", LARGE, timeout=1)
        until(lambda: metric(unlimited, REQUESTS) == 1)
        until(lambda: metric(unlimited, "hotrows_queue_bytes") < LARGE.nbytes)


def test_a_server_stops_with_long_requests_running_and_waiting(unlimited, threads):
    with client_of(unlimited, "grpc") as db, client_of(unlimited, "lane") as other:
        answers = [start_endless_run(unlimited, db, threads)]
        answers += [threads.submit(each.model("endless").run, {"x": ONE}) for each in (db, other)]
        until(lambda: metric(unlimited, REQUESTS) == 3)
        unlimited.process.terminate()
        assert unlimited.process.wait(10) == 0
    assert all(isinstance(each.exception(), hotrows.Error) for each in answers)


def test_an_invalid_long_op_is_refused_without_waiting(unlimited, threads):
    column = np.ones((2**15, 1), np.float32)
    with client_of(unlimited, "grpc") as db:
        start_endless_run(unlimited, db, threads)
        with pytest.raises(InvalidRequest, match="over the limit of 1,024 MiB"):
            db.compute("MatMul", column, column.T, timeout=20)


def test_a_long_run_on_a_server_reads_its_rows_at_one_version(remote):
    table = remote.create_table("long_rows", dim=1, num_rows=1)
    model = remote.load_model(
        "long", parsed("""(float[n] x, float[1, 1] row) => (float[1, n] y) { y = Mul(x, row) }""")
    )
    for value in (2, 3):
        version = table.put([0], [[value]])
        out = model.run({"x": LARGE, "row": Lookup("long_rows", [0])})
        assert (out["y"] == value).all() and out.version == version
    remote.drop_model("long")
    remote.drop_table("long_rows")


@pytest.mark.parametrize("limit", ["values", "multiply_adds", "kernels", "peak_bytes"])
def test_a_run_over_any_short_limit_is_long_and_gives_the_same_bits(local, limit):
    make(local, RANDOM.standard_normal((9, 64)))
    layers = nn.Sequential(nn.Linear(RANDOM.standard_normal((32, 64), np.float32)), nn.Tanh())
    given = {"input": Lookup("T", RANDOM.integers(9, size=100))}
    expected = local.load_model("short", layers).run(given)["output"]
    set_short_limits(local, **{limit: 1})
    model = local.load_model("long", layers)
    for _ in range(2):
        assert same_bits(model.run(given)["output"], expected)
    assert programs_of(local) == (1, 1) and runner_of(local).runs["compiled"] == 2
    local.drop_model("long")
    assert programs_of(local) == (0, 0) and runner_of(local).nbytes == 0


@pytest.mark.parametrize("ids", [1_000, 100_000])  # The larger one is validated late.
def test_a_large_pool_makes_a_small_run_long(local, ids):
    make(local, [[1.0, 2.0]])
    set_short_limits(local, values=1_999)
    model = local.load_model("m", DOUBLER)
    for count, programs in ((999, (1, 0)), (ids, (1, 1))):
        y = model.run({"x": Pool("T", np.zeros((1, count), np.int64))})["y"]
        assert y.tolist() == [[2 * count, 4 * count]] and programs_of(local) == programs


def test_a_long_run_makes_only_one_dry_run_among_the_short_ones(local, monkeypatch):
    set_short_limits(local, values=0)
    model, choose_bindings, only_short = (
        local.load_model("m", DOUBLER),
        program._choose_bindings,
        [],
    )

    def record(*args):
        only_short.append(args[-1])
        return choose_bindings(*args)

    monkeypatch.setattr(program, "_choose_bindings", record)
    assert [model.run({"x": ONE})["y"].item() for _ in range(3)] == [2, 2, 2]
    assert only_short == [True, False]


def test_a_run_that_is_out_of_memory_frees_the_other_cache(local, monkeypatch):
    model, choose_bindings = local.load_model("m", DOUBLER), program._choose_bindings
    model.run({"x": ONE})
    set_short_limits(local, values=0)

    def fail_while_short_programs_are_cached(*args):
        if not args[-1] and programs_of(local)[0]:
            raise hotrows.OutOfMemory("there is no room")
        return choose_bindings(*args)

    monkeypatch.setattr(program, "_choose_bindings", fail_while_short_programs_are_cached)
    assert model.run({"x": [[1.0, 2.0]]})["y"].tolist() == [[2, 4]]
    assert programs_of(local) == (0, 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "is_long"),
    [
        ((1, 4096, 4096), np.float32, False),
        ((1, 4096, 8192), np.float16, False),
        ((2**20, 1, 1), np.float32, True),  # Each of these products takes a whole tile.
    ],
)
def test_a_product_on_a_gpu_is_weighted_by_its_dtype_and_its_tiles(shape, dtype, is_long):
    short = GPU_SHORT_LIMITS._replace(multiply_adds=2**36)
    device = ShortDryRun(DryRunLimits(2**60, 2**60, 2**60), short, gpu=0)
    x = empty(Backend("dry", device), shape, np.dtype(dtype))
    x @ x.permute(0, 2, 1)
    with pytest.raises(LongRequest) if is_long else contextlib.nullcontext():
        device.check_short()
