"""These tests truncate or overwrite logs and other files, under running and stopped servers."""

import contextlib
import os
import shutil
import struct

import numpy as np
import pytest
from simulated_disk import SECTOR, Action, Call
from storage_support import (
    copy_of,
    differences,
    dump,
    flip,
    follow_advice,
    keys_in,
    only,
    open_error,
    restored,
    zero,
)

import hotrows_server
from hotrows import StorageError
from hotrows_server._store import maintenance
from hotrows_server._store.disk.directory import Directory
from support import until
from tiny_models import factors, times

HEADER = 48
KEYS = list(range(20))


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(maintenance, "_MAINTENANCE_SECONDS", 0.01)
    monkeypatch.setattr(maintenance, "_FLUSH_SECONDS", 0.02)


def fill(db):
    """Each record ends in many zeros, as a hole in a file does."""
    table = db.create_table("t", dim=100)
    for key in KEYS:
        table.put([key], np.eye(1, 100))
    return table


def header_has_caught_up(log):
    return struct.unpack_from("<16xQ8xQ", log.read_bytes()) == (log.stat().st_size,) * 2


def has_repaired(damaged):
    """Return whether a snapshot has ended, and has removed every file that it made needless."""
    manifest = (damaged.parent / "manifest.json").read_text()
    files = set(os.listdir(damaged.parent)) - {"manifest.json", "lock"}
    return damaged.name not in files and all(name in manifest for name in files)


def cut_and_append(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    with path.open("ab") as file:
        file.write(b"x" * (size - size // 2))


def cut_and_extend(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


def replace_with_copy(path):
    os.link(path, path.parent.with_name("link"))  # The server's own file then still has a name.
    os.replace(shutil.copy(path, path.parent.with_name("copy")), path)


HARMS = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut in its last record": lambda path: os.truncate(
        path, path.read_bytes().rindex(b"HRW1") + 60
    ),
    "cut and appended to": cut_and_append,
    "cut and extended": cut_and_extend,
    "overwritten": lambda path: path.write_bytes(b"-" + path.read_bytes()[1:]),
    "replaced": replace_with_copy,
}


@pytest.mark.parametrize("harm", HARMS)
def test_an_idle_server_repairs_damage_to_its_log(data, device, harm, caplog):
    with hotrows_server.open(data, device=device) as db:
        fill(db)
        HARMS[harm](log := only(data, "*.log"))
        until(lambda: has_repaired(log))
        assert f"{log.name}' is damaged" in caplog.text
        assert keys_in(copy_of(data), device) == KEYS


@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.parametrize("harm", [*HARMS.values(), os.unlink], ids=[*HARMS, "removed"])
def test_no_write_is_acknowledged_into_a_damaged_log(data, device, harm, durability, monkeypatch):
    monkeypatch.setattr(maintenance, "_MAINTENANCE_SECONDS", 3600)
    with hotrows_server.open(data, device=device, durability=durability) as db:
        table = fill(db)
        harm(log := only(data, "*.log"))
        for key in (100, 101):
            with pytest.raises(StorageError, match=f"has lost its file {log.name}"):
                table.put([key], np.ones((1, 100)))
        db.snapshot()
        table.put([102], np.ones((1, 100)))
        assert keys_in(copy_of(data), device) == [*KEYS, 102]


@pytest.mark.parametrize("harm", ["emptied", "overwritten"])
def test_an_idle_server_repairs_damage_to_any_other_file(data, device, harm):
    with hotrows_server.open(data, device=device) as db:
        db.load("saved", [[1]])
        db.load_model("m", times(2))
        db.snapshot()
        fill(db)
        data = copy_of(data)
    # With no log of its own, it keeps the killed server's as an older one.
    with hotrows_server.open(data, device=device, durability="snapshots") as db:
        for pattern in ("*.log", "*-saved.safetensors", "*.ids", "*.onnx"):
            HARMS[harm](path := only(data, pattern))
            until(lambda: has_repaired(path))
        manifest = (data / "manifest.json").read_bytes()
        for damage in (HARMS[harm], os.unlink):
            damage(path := data / "manifest.json")
            until(lambda: path.exists() and path.read_bytes() == manifest)
        with hotrows_server.open(copy_of(data), device=device) as restarted:
            assert not differences(dump(restarted), dump(db)) and factors(restarted) == {"m": 2}


def test_a_backups_links_are_not_taken_for_damage(data, device, tmp_path, caplog):
    with hotrows_server.open(data, device=device) as db:
        db.load("t", [[1]])
        os.link(path := only(data, "*.safetensors"), tmp_path / "backup")
        db.snapshot()
        assert path.exists() and "damaged" not in caplog.text


def killed_when_idle(data, device, durability="sync"):
    with hotrows_server.open(data, device=device, durability=durability) as db:
        fill(db)
        until(lambda: header_has_caught_up(only(data, "*.log")))
        killed = copy_of(data)
    return killed, only(killed, "*.log")


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_log_that_has_lost_synced_writes_is_rejected(data, device, durability):
    killed, log = killed_when_idle(data, device, durability)
    size = log.stat().st_size
    last_record = log.read_bytes().rindex(b"HRW1")
    for length in (0, 20, HEADER, size // 2, last_record, size - 1):
        with restored(log):
            os.truncate(log, length)
            assert f"{log.name}' is damaged" in open_error(killed, device)
    for start, stop in ((0, SECTOR), (4 * SECTOR, size), (last_record, size)):
        with restored(log):
            zero(log, start, stop)
            assert f"{log.name}' is damaged" in open_error(killed, device)
    with restored(log):
        shutil.copy(only(data, "*.log"), log)  # This log is valid, but it is another log.
        assert f"{log.name}' is damaged" in open_error(killed, device)
    assert keys_in(killed, device) == KEYS


@pytest.mark.parametrize("at", [16, 32])
def test_either_synced_length_may_be_torn(data, device, at):
    """A copy that is taken while the server rewrites one can have half of it."""
    killed, log = killed_when_idle(data, device)
    flip(log, at + 1)
    assert keys_in(copy_of(killed), device) == KEYS
    os.truncate(log, HEADER)
    assert "had been synced" in open_error(killed, device)


@pytest.mark.parametrize("records", [None, 0, 7], ids=["no header", "no record", "some records"])
def test_the_advice_discards_the_damage_and_goes_on(tmp_path, device, records):
    killed, log = killed_when_idle(tmp_path / "it's here" / "data", device)
    record_bytes = log.read_bytes().index(b"HRW1", HEADER + 1) - HEADER
    os.truncate(log, 9 if records is None else HEADER + records * record_bytes + 60)
    follow_advice(open_error(killed, device))
    with hotrows_server.open(killed, device=device) as db:
        db.table("t").put([100], np.ones((1, 100)))
        assert not list(killed.glob("*discard*"))
        assert keys_in(copy_of(killed), device) == [*KEYS[: records or 0], 100]


def test_a_kill_before_the_damage_is_repaired_is_not_silent(data, device, monkeypatch):
    monkeypatch.setattr(maintenance, "_FLUSH_SECONDS", 3600)  # So the header lags behind.
    with hotrows_server.open(data, device=device) as db:
        fill(db)
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "space", lambda _: (0, 1))
            os.truncate(log := only(data, "*.log"), HEADER)
            with contextlib.suppress(StorageError):
                db.snapshot()
            monkeypatch.setattr(maintenance.StorageMaintenance, "_snapshot_is_due", lambda _: False)
            with db._body._transport.store.maintenance.snapshots.lock:
                killed = copy_of(data)
    why = open_error(killed, device)
    assert f"{log.name}' is damaged" in why
    follow_advice(why)
    assert keys_in(killed, device) == []


@pytest.mark.parametrize("put_back", [shutil.copy, os.replace], ids=["overwritten", "replaced"])
@pytest.mark.parametrize("noticed_by", ["a write", "a check"])
def test_an_older_copy_does_not_pass_for_the_log(data, device, monkeypatch, put_back, noticed_by):
    monkeypatch.setattr(maintenance, "_MAINTENANCE_SECONDS", 3600)
    with hotrows_server.open(data, device=device) as db:
        db.create_table("other", dim=1).put([1], [[1]])
        older = shutil.copy(log := only(data, "*.log"), data.with_name("older"))
        table = fill(db)
        until(lambda: header_has_caught_up(log))
        put_back(older, log)
        if noticed_by == "a write":
            with pytest.raises(StorageError):
                table.put([100], np.ones((1, 100)))
        else:
            db._body._transport.store.catalog.check_files()
        killed = copy_of(data)
    assert f"{log.name}' is damaged" in open_error(killed, device)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_backup_that_is_linked_over_the_log_is_left_as_it_is(data, device, monkeypatch, link):
    monkeypatch.setattr(maintenance, "_MAINTENANCE_SECONDS", 3600)
    with hotrows_server.open(data, device=device) as db:
        db.create_table("other", dim=1).put([1], [[1]])
        backup = shutil.copy(log := only(data, "*.log"), data.with_name("backup"))
        before = backup.read_bytes()
        fill(db)
        log.unlink()
        link(backup, log)
        db._body._transport.store.catalog.check_files()
        killed = copy_of(data)
    assert backup.read_bytes() == before
    assert log.name in open_error(killed, device)
    assert keys_in(data, device) == KEYS


def test_a_stop_that_cannot_take_a_snapshot_records_the_synced_length(start, disk, device):
    server = start("--durability", "async", changes=["never_flushing"])
    with server.connect() as db:
        fill(db)
    disk.rule(Action.FAIL, Call.CREATE)
    assert server.stop() == 1
    os.truncate(only(disk.path, "*.log"), HEADER)
    assert "had been synced" in open_error(disk.path, device)


def test_the_header_costs_no_sync(start, disk):
    db = start(changes=["hurried"]).connect()
    disk.rule(Action.PASS, Call.SYNC, "*.log")
    fill(db)
    until(lambda: header_has_caught_up(only(disk.path, "*.log")))
    assert disk.hits() == len(KEYS)


def test_a_log_that_is_cut_right_after_its_first_writes_is_rejected(data, device, monkeypatch):
    # With no background update of the header, the write itself must record a synced length.
    monkeypatch.setattr(maintenance, "_FLUSH_SECONDS", 3600)
    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=1).put([1], [[1]])
        killed = copy_of(data)
    os.truncate(log := only(killed, "*.log"), HEADER)
    assert log.name in open_error(killed, device)
