"""These tests check what a snapshot holds, when it is taken, and what continues meanwhile."""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file
from simulated_disk import Action, Call, files_in
from storage_support import (
    KINDS,
    copy_of,
    create_all,
    differences,
    dump,
    dump_of,
    keys_for,
    only,
    train,
)

import hotrows_server
from hotrows import Adam, Delete, Put
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES
from support import contents, make, until


def test_a_snapshot_keeps_the_step_count(data, device):
    with hotrows_server.open(data, device=device) as db:
        table = make(db, optimizer=Adam(lr=0.1))
        for _ in range(2):
            table.update([0], [[1, 1]])
        assert db.snapshot() == 3
        killed = copy_of(data)
    assert only(killed, "*.log").stat().st_size == FILE_HEADER_BYTES
    with hotrows_server.open(killed, device=device) as db:
        assert db.table("T").update([0], [[-1, 2]]) == 4
        assert db.table("T")[0] == pytest.approx([0.773801, 1.703221], abs=1e-6)


def test_a_kill_halfway_leaves_the_older_snapshot(start, disk, device):
    server = start("--durability", "snapshots")
    db = server.connect()
    create_all(db)
    train(db, 0)
    db.snapshot()
    held, older = dump(db), files_in(disk.path)
    train(db, 1)
    disk.rule(Action.KILL_MIDWAY, Call.WRITE, "*.safetensors", skip=9)
    db.close()
    assert server.stop() == -signal.SIGKILL
    assert older.items() < files_in(disk.path).items()
    assert not differences(dump_of(disk.path, device), held)
    assert [name for name in files_in(disk.path).keys() ^ older if not name.endswith(".log")] == []


def test_a_log_that_grows_is_replaced_by_a_snapshot(start, disk, device):
    server = start("--snapshot-log-mib", "1", changes=["hurried"])
    db = server.connect()
    table = db.create_table("t", dim=1024, num_rows=64)
    first = only(disk.path, "*.log")
    for number in range(3):
        table.put(np.arange(64), np.full((64, 1024), number, np.float32))
    assert first.exists() and not list(disk.path.glob("*.safetensors"))
    for _ in range(1 + max(1 << 20, table.info().row_bytes) // (256 << 10)):
        table.update(np.arange(64), np.ones((64, 1024), np.float32))
    until(lambda: not first.exists())
    assert not differences(dump_of(disk.after_cut(), device), dump(db))


def test_a_snapshot_rewrites_only_the_tables_that_changed(data, device):
    with hotrows_server.open(data, device=device) as db:
        make(db, name="still")
        busy = make(db, name="busy")
        db.snapshot()
        before = set(data.iterdir())
        busy.update([0], [[1, 1]])
        db.snapshot()
        after = set(data.iterdir())
    assert before & after == {data / "lock", data / "manifest.json", only(data, "*-still.*")}
    assert len(before) == len(after) == 6


def test_a_clean_stop_leaves_no_log_to_replay(start, disk):
    server = start()
    db = server.connect()
    create_all(db)
    train(db, 0)
    held = dump(db)
    db.close()
    assert server.stop() == 0
    assert only(disk.path, "*.log").stat().st_size == FILE_HEADER_BYTES
    disk.cut_power()
    server = start()
    assert not differences(dump(server.connect()), held)
    assert "recovered 6 tables and 0 logged writes" in server.log()


def held_snapshot(db, disk, threads):
    """Start a snapshot, and return once it is about to write its first table."""
    disk.rule(Action.HOLD, Call.CREATE, "*.safetensors", during="snapshot")
    snapshot = threads.submit(db.snapshot)
    until(disk.hits)
    return snapshot


@pytest.mark.parametrize("durability", ["sync", "snapshots"])
def test_reads_and_writes_go_on_and_do_not_harm_it(start, disk, device, threads, durability):
    db = start("--durability", durability).connect()
    create_all(db)
    train(db, 0)
    before = dump(db)
    snapshot = held_snapshot(db, disk, threads)
    assert not differences(dump(db), before)
    keyed = [name for name in KINDS if name != "dense"]
    db.write([Delete(name, keys_for(name, np.arange(40))) for name in keyed])
    new = np.arange(100, 2100)  # These take the freed slots, and grow the tables.
    db.write([Put(k, keys_for(k, new), np.ones((len(new), KINDS[k]["dim"]))) for k in keyed])
    train(db, 1)
    assert not snapshot.done()
    disk.heal()
    assert snapshot.result() == 8
    wanted = dump(db) if durability == "sync" else before
    assert not differences(dump_of(disk.after_cut(), device), wanted)


def test_tables_that_are_dropped_or_replaced_meanwhile_stay_so(start, disk, device, threads):
    db = start().connect()
    create_all(db)
    train(db, 0)
    snapshot = held_snapshot(db, disk, threads)
    db.drop_table("string")
    db.drop_table("keyed")
    db.create_table("keyed", dim=2).put([5], [[1, 2]])
    with db.publish("release") as draft:
        draft.load("dense", np.ones((3, 4)))
    disk.heal()
    snapshot.result()
    with hotrows_server.open(disk.after_cut(), device=device) as restarted:
        assert not differences(dump(restarted), dump(db))
        assert restarted.rollback("release") == db.rollback("release")
        assert not differences(dump(restarted), dump(db))


def test_with_no_room_for_a_copy_writes_wait_and_reads_do_not(start, disk, local, device, threads):
    server = start(changes=["no_room_for_copies"])
    db = server.connect()
    for each in (db, local):
        create_all(each)
        train(each, 0, writes=16)  # Its deletes leave gaps between the slots.
    snapshot = held_snapshot(db, disk, threads)
    writes = threads.submit(train, db, 1)
    for _ in range(20):
        read = db.table("dense").lookup(np.arange(40))
        assert read.version == 16 and (read.rows == local.table("dense")[np.arange(40)]).all()
    disk.heal()
    assert snapshot.result() == 16 and "no room for a copy" in server.log()
    writes.result()
    train(local, 1)
    assert not differences(dump_of(disk.after_cut(), device), dump(local))


def test_its_files_open_with_the_safetensors_library(data, device):
    with hotrows_server.open(data, device=device) as db:
        create_all(db)
        train(db, 0)
        db.snapshot()
        for name, settings in KINDS.items():
            tensors = load_file(only(data, f"*-{name}.safetensors"))
            held, rows = contents(db.table(name)), tensors["rows"]
            if name == "string":
                texts = np.split(tensors["key_bytes"], tensors["key_ends"][:-1])
                keys = [text.tobytes().decode() for text in texts]
            else:
                keys = tensors.get("keys", np.arange(len(rows))).tolist()
            assert sorted(keys) == sorted(held) and len(rows) == len(keys)
            if name != "int8":  # An int8 table's rows are stored as bytes, with their scales.
                assert rows.dtype == settings.get("dtype", "float32")
                assert dict(zip(keys, rows.tolist(), strict=True)) == held
                assert len(tensors["state"]) == len(keys) and tensors["state"].any()
