"""These tests check that models are listed, replaced, dropped, published and rolled back."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest

import hotrows_server
from hotrows import Conflict, InvalidRequest, Lookup, NotFound, Overloaded
from hotrows._files.onnx_file import read_model
from hotrows_server._store import catalog, uploads
from hotrows_server.dense import nn
from support import rows_of
from tiny_models import factors, times


@pytest.fixture(params=["memory", "disk"])
def any_db(request, tmp_path, device):
    with hotrows_server.open(tmp_path if request.param == "disk" else None, device=device) as db:
        yield db


def test_a_model_is_loaded_listed_replaced_and_dropped(db):
    table = db.load("b", [[7]])
    version = table.lookup(0).version
    db.load_model("b", times(2))
    db.load_model("a", times(3))
    assert (db.models(), db.tables(), table.lookup(0).version) == (["a", "b"], ["b"], version + 2)
    with pytest.raises(Conflict, match="model 'b' already exists; pass replace=True"):
        db.load_model("b", times(4))
    assert factors(db) == {"a": 3, "b": 2}
    db.load_model("a", times(5), replace=True)
    db.drop_model("b")
    assert (factors(db), rows_of(table)) == ({"a": 5}, [[7]])
    for call in (db.model, db.drop_model):
        with pytest.raises(NotFound, match="there is no model 'b'"):
            call("b")
        with pytest.raises(InvalidRequest, match="bad model name"):
            call("../b")
    with pytest.raises(InvalidRequest, match="bad model name"):
        db.load_model("../b", times(1))


def test_a_model_that_cannot_run_leaves_the_old_one(remote):
    remote.load_model("m", times(2))
    with pytest.raises(InvalidRequest, match="Gemx"):
        remote.load_model("m", read_model(times(3)).replace(b"Gemm", b"Gemx"), replace=True)
    assert factors(remote) == {"m": 2}


def test_an_unexpected_failure_reaches_the_caller_as_it_is(local, monkeypatch):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr(uploads.Upload, "finish", fail)
    with pytest.raises(MemoryError):
        local.load_model("m", times(2))
    assert local.models() == []


def test_a_release_and_its_rollback(any_db):
    any_db.load("t", [[1]])
    any_db.load_model("old", times(2), dtype="float16")
    any_db.load_model("other", times(3))
    with any_db.publish("r") as draft:
        draft.load_model("old", times(4))
        draft.load("t", [[10]])
        draft.load_model("new", times(5))
        assert factors(any_db) == {"old": 2, "other": 3}
    out = any_db.model("old").run({"input": Lookup("t", [0])})
    assert (out["output"].item(), out.version) == (40, draft.version)
    assert factors(any_db) == {"new": 5, "old": 4, "other": 3}
    assert (any_db.releases()[0].tables, any_db.releases()[0].models) == (("t",), ("new", "old"))
    assert any_db.rollback("r") == draft.version + 1
    assert (factors(any_db), rows_of(any_db.table("t"))) == ({"old": 2, "other": 3}, [[1]])
    assert any_db.model("old").info().dtype == "float16"


def test_a_rollback_after_drops(any_db):
    any_db.load_model("old", times(2))
    with any_db.publish("models-alone") as draft:
        draft.load_model("old", times(3))
        draft.load_model("new", times(4))
    any_db.drop_model("old")
    any_db.drop_model("new")
    any_db.load_model("new", times(5))  # This model is not the release's.
    any_db.rollback("models-alone")
    assert factors(any_db) == {"new": 5, "old": 2}


def test_no_run_mixes_two_releases(remote, threads):
    def publish_and_roll_back():
        for _ in range(15):
            with remote.publish("flip") as draft:
                draft.load("t", [[-1]])
                draft.load_model("m", times(-1))
            remote.rollback("flip")

    remote.load("t", [[1]])
    model, seen = remote.load_model("m", times(1)), set()
    flipping = threads.submit(publish_and_roll_back)
    while not seen or not flipping.done():
        seen.add(model.run({"input": Lookup("t", [0])})["output"].item())
    flipping.result()
    assert seen == {1}


def test_a_failed_model_blocks_its_release_until_it_is_loaded(remote):
    with (
        pytest.raises(InvalidRequest, match="model 't' was not loaded whole"),
        remote.publish("held") as draft,
    ):
        with pytest.raises(InvalidRequest, match="not an ONNX model"):
            draft.load_model("t", b"no model")
        draft.load("t", [[1]])
    assert (remote.tables(), remote.models()) == ([], [])
    with remote.publish("held") as draft:
        with pytest.raises(InvalidRequest, match="Gemx"):
            draft.load_model("t", read_model(times(3)).replace(b"Gemm", b"Gemx"))
        draft.load_model("t", times(2))
    assert factors(remote) == {"t": 2}
    remote.rollback("held")


def test_a_model_that_has_run_is_freed_as_soon_as_it_is_removed(any_db):
    def after_a_run():
        assert factors(any_db) == {"m": 2}
        return weakref.ref(any_db._body._transport.store.catalog.model("m"))

    def publish():
        with any_db.publish("r") as draft:
            draft.load_model("m", times(2))

    gc.disable()
    try:
        for end in (
            publish,
            lambda: any_db.rollback("r"),
            lambda: any_db.drop_model("m"),
            any_db.close,
        ):
            if not any_db.models():
                any_db.load_model("m", times(2))
            model = after_a_run()
            end()
            assert model() is None
    finally:
        gc.enable()


def test_the_number_of_models_is_bounded(local, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_MODELS", 2)
    local.load_model("a", times(1))
    with pytest.raises(InvalidRequest, match="over 2 models"), local.publish("r") as draft:
        draft.load_model("b", times(2))
        local.load_model("c", times(3))
    local.load_model("a", times(4), replace=True)
    assert factors(local) == {"a": 4, "c": 3}


def test_the_bytes_in_drafts_are_bounded(local, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_DRAFT_BYTES", 2 * len(read_model(times(1))))
    with pytest.raises(InvalidRequest, match="publish them in several"):  # noqa: SIM117
        with local.publish("r") as draft:
            for name in "aab":
                draft.load_model(name, times(1))
            with pytest.raises(Overloaded, match="other loads hold"):
                local.load_model("c", times(1))
            draft.load_model("c", times(1))
    for name in "abc":
        local.load_model(name, times(2))
    assert factors(local) == {"a": 2, "b": 2, "c": 2}


def test_status_lists_models(server, remote):
    def status(*options):
        command = [sys.executable, "-m", "hotrows_server", "status", "--server", server.address]
        return subprocess.run([*command, *options], capture_output=True, text=True).stdout

    remote.load_model("ranker", nn.Sequential(nn.Conv(np.ones((2, 3, 4)))), dtype="float16")
    row = "ranker input[batch, 3, ?] output float16 48 bytes"
    assert status().splitlines()[-1].split() == row.split()
    (listed,) = json.loads(status("--json"))["models"]
    assert listed["inputs"] == {"input": {"dtype": "float32", "shape": ["batch", 3, None]}}
    assert (listed["name"], listed["ops"]["Conv"]) == ("ranker", 1)
