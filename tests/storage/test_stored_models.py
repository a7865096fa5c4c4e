"""These tests check saved models across restarts, crashes, and damaged or lost files."""

import itertools
import os
import signal
from errno import ENOSPC

import pytest
from simulated_disk import Action, Call, files_in
from storage_support import copy_of, flip, only, restored, version_of

import hotrows
import hotrows_server
from hotrows import InvalidRequest, NotFound, StorageError
from hotrows_server._store import recovery
from support import rows_of
from tiny_models import factors, times

HARMS = [os.unlink, lambda path: os.truncate(path, 9)]


def factors_in(data, device):
    with hotrows_server.open(data, device=device) as db:
        return factors(db)


def publish(db):
    with db.publish("r") as draft:
        draft.load("t", [[2]])
        draft.load_model("old", times(20))
        draft.load_model("new", times(30))


def prepare(db):
    db.load("t", [[1]])
    db.load_model("old", times(10), dtype="float16")


def held(db):
    return rows_of(db.table("t")), factors(db)


BEFORE, AFTER = ([[1]], {"old": 10}), ([[2]], {"new": 30, "old": 20})


@pytest.mark.parametrize("durability", ["sync", "snapshots"])
def test_a_release_is_rolled_back_after_a_kill(data, device, durability):
    with hotrows_server.open(data, device=device, durability=durability) as db:
        prepare(db)
        publish(db)
        killed = copy_of(data)
    with hotrows_server.open(killed, device="cpu") as db:
        assert (held(db), version_of(db), db.releases()[0].models) == (AFTER, 3, ("new", "old"))
        db.rollback("r")
        assert only(killed, "*.onnx").name.endswith("-old.onnx")
    with hotrows_server.open(killed, device=device) as db:
        assert (held(db), db.model("old").info().dtype) == (BEFORE, "float16")
        db.drop_model("old")
        assert not list(killed.glob("*.onnx")) and factors_in(copy_of(killed), device) == {}


def test_a_power_cut_leaves_all_of_a_release_or_none(start, disk, device):
    def after_cuts():
        found = []
        for seed in (None, 0, 1):
            with hotrows_server.open(disk.after_cut(seed), device="cpu") as db:
                found.append(held(db))
        return found

    db = (server := start()).connect()
    prepare(db)
    assert after_cuts() == [BEFORE] * 3
    for syncs in itertools.count():
        disk.rule(Action.KILL_BEFORE, Call.SYNC, during="publish", skip=syncs)
        try:
            publish(db)
            break
        except hotrows.OutcomeUnknown:
            assert server.wait() == -signal.SIGKILL
        assert all(each in (BEFORE, AFTER) for each in after_cuts())
        disk.heal()
        disk.cut_power(None)
        db = (server := start()).connect()
        assert held(db) == BEFORE and len(list(disk.path.glob("*.onnx"))) == 1
    assert syncs > 0 and after_cuts() == [AFTER] * 3
    db.rollback("r")
    assert after_cuts() == [BEFORE] * 3


def test_a_disk_that_fills_during_a_load(start, disk):
    prepare(db := start().connect())
    disk.rule(Action.FAIL, Call.WRITE, "*.onnx", error=ENOSPC)
    with pytest.raises(StorageError, match="cannot save model 'old': no space"):
        db.load_model("old", times(20), replace=True)
    assert held(db) == BEFORE
    disk.heal()
    db.load_model("old", times(30), replace=True)
    assert factors(db) == {"old": 30}


def test_a_missing_or_damaged_model_is_rejected_by_name(data, device):
    with hotrows_server.open(data, device=device) as db:
        prepare(db)
    for harm in (*HARMS, lambda path: flip(path, 40)):
        with restored(path := only(data, "*.onnx")):
            harm(path)
            before = files_in(data)
            with pytest.raises(StorageError, match=f"{path.name}' is (missing|damaged)"):
                hotrows_server.open(data, device=device)
            assert files_in(data) == before
    assert factors_in(data, device) == {"old": 10}


@pytest.mark.parametrize("harm", [*HARMS, lambda path: flip(path, 40)])
def test_damage_to_a_replaced_model_fails_only_the_rollback(data, device, harm):
    with hotrows_server.open(data, device=device) as db:
        prepare(db)
        previous = only(data, "*.onnx")
        publish(db)
    harm(previous)
    with hotrows_server.open(data, device=device) as db:
        with pytest.raises(StorageError, match=previous.name):
            db.rollback("r")
        assert held(db) == AFTER


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("then", ["stop", "snapshot", "publish"])
def test_a_model_whose_file_is_lost_is_saved_again(data, device, harm, then):
    with hotrows_server.open(data, device=device) as db:
        prepare(db)
    with hotrows_server.open(data, device=device) as db:
        harm(only(data, "*.onnx"))
        if then == "snapshot":
            db.snapshot()
            db.table("t").put([0], [[5]])
            data = copy_of(data)
        elif then == "publish":
            publish(db)
            db.rollback("r")
    assert factors_in(data, device) == {"old": 10}


def test_a_model_that_cannot_run_here_does_not_stop_a_start(data, device, monkeypatch, caplog):
    def refuse(*_):
        raise InvalidRequest("it is over a limit of this device")

    with hotrows_server.open(data, device=device) as db:
        prepare(db)
        db.load_model("other", times(2))
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "Model", refuse)
        with hotrows_server.open(data, device=device) as db:
            assert "model 'old' stays saved, but cannot run here: it is over" in caplog.text
            assert held(db) == ([[1]], {})
            with pytest.raises(NotFound, match="is saved, but this server could not load it"):
                db.model("old")
            db.drop_model("other")
    assert factors_in(data, device) == {"old": 10}
