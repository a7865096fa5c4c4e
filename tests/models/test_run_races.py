"""These tests check that a run sees one version despite concurrent runs, switches and drops."""

import threading

import numpy as np
import pytest
from run_support import DOUBLER, RANDOM, runner_of

from hotrows import InvalidRequest, Lookup, Pool
from hotrows_server.dense import nn
from support import T, make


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
        # Each model inverts only its own release's rows, and fails on those of most other releases.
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
    catalog, find = local._body._transport.store.catalog, cache._find_model
    old = [catalog.model("m")]
    with local.publish("r") as draft:
        draft.load("t", np.float32([[4]]))
        draft.load_model("m", nn.Sequential(nn.Linear([[0.25]])))
    cache._find_model = lambda name: old.pop() if old else find(name)
    assert model.run({"input": Lookup("t", [0])})["output"].item() == 1


def test_dropping_a_model_does_not_wait_for_a_run(local):
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    local.load_model("other", DOUBLER).run({"x": T})
    find = cache._find_model

    def drop_meanwhile(name):
        if "other" in local.models():
            local.drop_model("other")
        return find(name)

    cache._find_model = drop_meanwhile
    assert model.run({"x": [[1]]})["y"].item() == 2
    assert cache.programs == 0


@pytest.mark.parametrize("ids", [4, 40_000])
def test_reads_never_fill_arrays_that_were_made_for_a_table_since_replaced(local, ids):
    make(local)
    model, cache = local.load_model("m", DOUBLER), runner_of(local)
    find, wider = cache._find_model, [np.ones((4, 64), np.float32)]

    def replace_meanwhile(name):
        if wider:
            local.load("T", wider.pop(), replace=True)
        return find(name)

    cache._find_model = replace_meanwhile
    y = model.run({"x": Lookup("T", np.arange(ids) % 4)})["y"]
    assert y.shape == (ids, 64) and (y == 2).all()
    with pytest.raises(InvalidRequest, match="table 'T': lengths add up to 1,"):
        model.run({"x": Pool("T", np.zeros(ids, int), lengths=[1])})
    with pytest.raises(InvalidRequest, match="table 'T': ids of shape"):
        model.run({"x": Pool("T", np.zeros(ids, int))})
