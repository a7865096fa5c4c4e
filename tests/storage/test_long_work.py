"""These tests check what waits for an export, a snapshot, a load or a create, and what stops it."""

import signal
import threading
import time

import numpy as np
import pytest
from simulated_disk import Action, Call
from storage_support import copy_of, differences, dump, dump_of

import hotrows
import hotrows_server
from hotrows import Put, Timeout
from hotrows_server import _native
from hotrows_server._store import host_copy
from hotrows_server._store.disk import data_files
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from support import contents, until
from tiny_models import times

ROWS = np.ones((5000, 8), np.float32)


class Gate:
    """A `Gate` stops a thread at some point of its work, until the test opens it."""

    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set

    def wait(self):
        self.reached.set()
        assert self._opened.wait(30)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open()


@pytest.fixture
def stored(data, device):
    """Return an in-process client with two tables that have unsaved writes."""
    with hotrows_server.open(data, device=device) as db:
        db.load("large", ROWS).put([0], ROWS[:1] * 2)
        db.load("small", [[0]]).put([0], [[1]])
        yield db


@pytest.fixture
def copying(stored, gate, monkeypatch):
    """Return a gate that stops the copying of the live table 'large'."""
    fill, live = HostCopy.fill, stored._body._transport.store.entry("large").table

    def gated(self, *args):
        if self._table is live:
            gate.wait()
        fill(self, *args)

    monkeypatch.setattr(HostCopy, "fill", gated)
    yield gate
    gate.open()


def publish(db, timeout=None):
    with db.publish("r", timeout=timeout) as draft:
        draft.load("large", ROWS * 7)


COPIERS = {
    "export": lambda db, timeout=None: db.table("large").to_numpy(timeout=timeout),
    "snapshot": lambda db, timeout=None: db.snapshot(timeout=timeout),
    "release": publish,
}


@pytest.mark.parametrize("kind", COPIERS)
def test_only_writes_to_the_table_being_copied_wait(stored, copying, threads, kind):
    work = threads.submit(COPIERS[kind], stored)
    assert copying.reached.wait(30)
    stored.table("small").put([0], [[2]], timeout=20)
    assert stored.table("large")[0].tolist() == [2] * 8
    with pytest.raises(Timeout):
        stored.table("large").put([0], ROWS[:1], timeout=0.05)
    copying.open()
    work.result()
    stored.table("large").put([0], ROWS[:1], timeout=20)


def test_a_snapshot_has_one_version_while_copied_tables_take_writes(
    data, device, gate, threads, monkeypatch
):
    fill = HostCopy.fill

    def gated(self, *args):
        if self.name == "large":
            gate.wait()
        fill(self, *args)

    with hotrows_server.open(data, device=device, durability="snapshots") as db:
        db.load("large", ROWS)
        db.load("small", [[0]])
        version = db.write([Put("large", [0], ROWS[:1] * 2), Put("small", [0], [[2]])])
        before = dump(db)
        monkeypatch.setattr(HostCopy, "fill", gated)
        snapshot = threads.submit(db.snapshot)
        assert gate.reached.wait(30)
        both = threads.submit(db.write, [Put("large", [0], ROWS[:1] * 3), Put("small", [0], [[3]])])
        db.table("small").put([0], [[4]], timeout=20)
        gate.open()
        assert snapshot.result() == version < both.result()
        assert not differences(dump_of(copy_of(data), device), before)


def test_a_table_stays_frozen_until_its_last_copy_ends(stored, copying, threads, monkeypatch):
    first = threads.submit(COPIERS["export"], stored)
    assert copying.reached.wait(30)
    monkeypatch.undo()
    stored.snapshot()
    with pytest.raises(Timeout):
        stored.table("large").put([0], ROWS[:1], timeout=0.05)
    copying.open()
    first.result()


@pytest.mark.parametrize("kind", COPIERS)
def test_a_copy_stops_at_its_deadline_and_changes_nothing(stored, data, device, monkeypatch, kind):
    engine = type(stored._body._transport.store.engine)
    download, live, pieces = engine.download, stored._body._transport.store.entry("large"), []

    def slow(self, copies, timeout):
        download(self, copies, timeout)
        if copies[0][0] is live.table:
            pieces.append(copies)
            time.sleep(max(timeout, 0) if timeout < 60 else 1)

    before = dump(stored)
    with monkeypatch.context() as patch:
        patch.setattr(host_copy, "_FILL_BYTES", ROWS.nbytes // 10)
        patch.setattr(host_copy, "CHUNK_BYTES", ROWS.nbytes // 2)
        patch.setattr(engine, "download", slow)
        with pytest.raises(Timeout):
            COPIERS[kind](stored, 1)
    assert 0 < len(pieces) <= 2
    assert not differences(dump(stored), before)
    stored.table("large").put([0], ROWS[:1], timeout=20)
    assert not differences(dump_of(copy_of(data), device), dump(stored))


@pytest.mark.parametrize("kind", ["snapshot", "load"])
def test_a_wait_for_another_change_ends_at_its_deadline(stored, copying, threads, kind):
    release = threads.submit(publish, stored)
    assert copying.reached.wait(30)
    with pytest.raises(Timeout):
        stored.snapshot(timeout=0.2) if kind == "snapshot" else stored.load("l", [[1]], timeout=0.2)
    copying.open()
    release.result()
    assert stored.tables() == ["large", "small"]


def test_other_changes_do_not_wait_for_a_large_create(stored, gate, threads, monkeypatch):
    make = TableEntry.make

    def gated(engine, name, settings, *rest):
        if settings.dim == 3:
            gate.wait()
        return make(engine, name, settings, *rest)

    monkeypatch.setattr(TableEntry, "make", gated)
    create = threads.submit(stored.create_table, "new", dim=3, num_rows=9)
    assert gate.reached.wait(30)
    stored.snapshot(timeout=20)
    stored.load("new", [[1]], timeout=20)
    gate.open()
    with pytest.raises(hotrows.Conflict, match="already exists"):
        create.result()
    assert contents(stored.table("new")) == {0: [1]}


def test_writes_to_other_tables_do_not_wait_for_the_disk_in_a_drop(start, disk, device, threads):
    db = start().connect()
    dropped, other = (db.create_table(name, dim=1) for name in ("dropped", "other"))
    disk.rule(Action.HOLD, Call.RENAME, during="drop")
    drop = threads.submit(db.drop_table, "dropped")
    until(disk.hits)
    late = threads.submit(dropped.put, [1], [[1]])
    other.put([1], [[1]], timeout=20)
    disk.heal()
    drop.result()
    with pytest.raises(hotrows.NotFound):
        late.result()
    db.create_table("dropped", dim=2)
    assert not differences(dump_of(disk.after_cut(), device), dump(db))


@pytest.mark.parametrize("kind", ["export", "snapshot", "release"])
def test_a_copy_stops_when_its_caller_goes(start, threads, kind):
    server = start(changes=["endless_copies"])
    db, leaving = server.connect(), server.connect()
    db.load("large", ROWS).put([0], ROWS[:1])
    work = threads.submit(COPIERS[kind], leaving)
    assert server.reaches("copying without end")
    leaving.close()
    assert work.exception(30) is not None
    db.table("large").put([0], ROWS[:1] * 2, timeout=20)
    assert not db.releases()


# These ask for 4 GB, but are stopped long before they have that much.
LARGE = {"num_rows": 1 << 24, "init": hotrows.Normal(1), "placement": "host"}
MAKERS = {
    "create": lambda db, **options: db.create_table("endless", dim=64, **LARGE, **options),
    "load": lambda db, **options: db.load(
        "endless", np.ones((1, 64)), keys=[0], **LARGE, **options
    ),
}


def at_each_check(monkeypatch, owner, method, action):
    """Run `action` before each check of a native method. Return a list of what stopped it."""
    original, errors = getattr(owner, method), []

    def watched(*args):
        try:
            return original(*args[:-1], lambda: (action(), args[-1]()))
        except BaseException as error:
            errors.append(type(error))
            raise

    monkeypatch.setattr(owner, method, watched)
    return errors


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("error", [Timeout, KeyboardInterrupt])
def test_making_a_table_stops_at_its_deadline_or_at_ctrl_c(
    stored, data, device, monkeypatch, kind, error
):
    def stop():
        time.sleep(0.3) if error is Timeout else signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(error):
        errors = at_each_check(patch, _native.Engine, "make_table", stop)
        MAKERS[kind](stored, timeout=0.3 if error is Timeout else None)
    assert errors == [error] and stored.tables() == ["large", "small"]
    stored.create_table("endless", dim=1, timeout=20)
    assert not differences(dump_of(copy_of(data), device), dump(stored))


def test_reserving_room_for_a_keyed_load_stops_at_its_deadline(stored, monkeypatch):
    errors = at_each_check(monkeypatch, _native.Table, "reserve_capacity", lambda: time.sleep(0.3))
    rows = np.broadcast_to(np.float32(1), (1 << 18, 4096))
    with pytest.raises(Timeout):
        stored.load("keyed", rows, keys=np.arange(len(rows)), placement="host", timeout=0.3)
    assert errors == [Timeout] and stored.tables() == ["large", "small"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_rollback_stops_at_its_deadline_and_changes_nothing(data, device, monkeypatch, in_memory):
    upload, pieces = _native.Table.upload, []

    def slow(self, *args):
        pieces.append(upload(self, *args))
        time.sleep(0.3)

    with hotrows_server.open(None if in_memory else data, device=device) as db:
        db.load("large", ROWS)
        publish(db)
        with monkeypatch.context() as patch, pytest.raises(Timeout):
            for module in (host_copy, data_files):
                patch.setattr(module, "CHUNK_BYTES", ROWS.nbytes // 100)
            patch.setattr(_native.Table, "upload", slow)
            db.rollback("r", timeout=0.3)
        assert 0 < len(pieces) < 20 and db.table("large")[0].tolist() == [7] * 8
        db.rollback("r")
        assert db.table("large")[0].tolist() == [1] * 8


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("cause", ["deadline", "caller", "drain"])
def test_a_server_stops_making_a_table_that_is_abandoned(start, threads, kind, cause):
    server = start("--drain-seconds", "0.1", changes=["endless_creates"])
    db, leaving = server.connect(), server.connect()
    db.create_table("first", dim=1)
    work = threads.submit(MAKERS[kind], leaving, timeout=1 if cause == "deadline" else 100)
    assert server.reaches("creating without end")
    if cause == "caller":
        leaving.close()
    elif cause == "drain":
        assert server.stop() == 0
    assert work.exception(30) is not None
    until(lambda: "no longer creating" in server.log())
    if cause != "drain":
        db.create_table("next", dim=1, timeout=20)
        assert db.tables() == ["first", "next"]


@pytest.mark.parametrize("kind", [*COPIERS, "model"])
def test_a_server_exits_after_its_drain_whatever_is_running(start, disk, device, threads, kind):
    endless = "endless_models" if kind == "model" else "endless_copies"
    server = start("--drain-seconds", "0.1", changes=[endless])
    db = server.connect()
    db.load("large", ROWS).put([0], ROWS[:1] * 2)
    threads.submit(COPIERS.get(kind, lambda db: db.load_model("m", times(2))), db)
    assert server.reaches("without end")
    assert server.stop() == 0 and "saved version 2" in server.log()
    with hotrows_server.open(disk.after_cut(), device=device) as restarted:
        assert restarted.tables() == ["large"] and restarted.table("large")[0].tolist() == [2] * 8
