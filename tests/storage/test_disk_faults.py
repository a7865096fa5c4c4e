"""These tests use a disk that fills or fails while the server runs, and then works again."""

import itertools
from errno import EIO, ENOSPC

import numpy as np
import pytest
from simulated_disk import Action, Call
from storage_support import copy_of, differences, dump, dump_of, keys_in

import hotrows
import hotrows_server
from hotrows import Adam, OutcomeUnknown, Put, StorageError
from support import contents, until


def put(db, *keys):
    return db.write([Put("t", list(keys), np.ones((len(keys), 2)))], write_id=f"put {keys}")


def put_when_healed(db, *keys):
    def works():
        try:
            return put(db, *keys)
        except StorageError:
            return False

    until(works)


def serving(start, *options, changes=("hurried",)):
    server = start(*options, changes=changes)
    db = server.connect()
    db.create_table("t", dim=2, optimizer=Adam())
    put(db, 1)
    return server, db


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_disk_that_fills_during_a_write(start, disk, device, durability):
    server, db = serving(start, "--durability", durability)
    before = dump(db)
    disk.rule(Action.FAIL, Call.WRITE, error=ENOSPC)
    for keys in ([2], range(100, 5000)):  # The second has grown the table by the time it fails.
        with pytest.raises(StorageError, match="no space"):
            db.table("t").put(keys, np.ones((len(keys), 2)))
    with pytest.raises(StorageError, match="no space"):
        db.snapshot()
    assert not differences(dump(db), before)
    disk.heal()
    assert put(db, 3) == 2
    server.kill()
    assert keys_in(disk.path, device) == [1, 3]


def test_a_write_whose_sync_fails_is_taken_back(start, disk, device):
    _, db = serving(start)
    disk.rule(Action.FAIL, Call.SYNC, "*.log", times=1)
    with pytest.raises(StorageError, match="input/output error; nothing was written"):
        put(db, 2)
    assert keys_in(copy_of(disk.path), device) == keys_in(disk.after_cut(), device) == [1]
    put(db, 2)  # The id of a refused write is free.
    assert keys_in(disk.after_cut(), device) == [1, 2]


@pytest.mark.parametrize("calls", [Call.SYNC, Call.SYNC | Call.TRUNCATE], ids=["sync", "truncate"])
def test_a_write_that_cannot_be_taken_back_has_an_unknown_outcome(start, disk, device, calls):
    _, db = serving(start)
    disk.rule(Action.FAIL, calls, "*.log")
    with pytest.raises(OutcomeUnknown, match="nor take the write back"):
        put(db, 2, 20)
    with pytest.raises(StorageError, match="cannot repair its log"):
        put(db, 3)
    assert sorted(contents(db.table("t"))) == [1]
    assert keys_in(copy_of(disk.path), device) == ([1, 2, 20] if Call.TRUNCATE in calls else [1])
    disk.heal()
    put(db, 4)
    assert keys_in(copy_of(disk.path), device) == keys_in(disk.after_cut(), device) == [1, 4]


def test_a_failed_sync_under_async_is_healed_by_a_snapshot(start, disk, device):
    server, db = serving(start, "--durability", "async")
    db.snapshot()
    disk.rule(Action.FAIL, Call.SYNC)
    put(db, 2)
    assert server.reaches("cannot sync its log: input/output error")
    with pytest.raises(StorageError, match="failed to sync its log"):
        put(db, 3)
    assert sorted(contents(db.table("t"))) == [1, 2]
    disk.heal()
    put_when_healed(db, 4)
    # The simulated disk, like Linux, never writes the pages whose sync failed.
    assert keys_in(disk.after_cut(), device)[:2] == [1, 2]
    until(lambda: keys_in(disk.after_cut(), device) == [1, 2, 4])


def test_a_restart_after_a_failed_sync_does_not_trust_the_page_cache(start, disk, device):
    server, db = serving(start, "--durability", "async", changes=["never_flushing"])
    put(db, 2)
    # Fail the syncs of every file, or a snapshot would repair the log.
    disk.rule(Action.FAIL, Call.SYNC)
    with pytest.raises(StorageError, match="cannot sync its log"):
        db.drop_table("t")
    server.kill()
    disk.heal()
    put(start().connect(), 3)
    assert keys_in(disk.after_cut(), device) == [1, 2, 3]


def test_a_start_that_fails_removes_nothing_that_a_power_cut_needs(start, disk, device):
    server, db = serving(start)
    db.close()
    disk.rule(Action.KILL_AFTER, Call.RENAME, during="stop", skip=1)
    assert server.stop() < 0  # With its last manifest in place, and not yet synced.
    disk.rule(Action.FAIL, Call.TRUNCATE)
    assert start().wait() == 1
    assert [keys_in(disk.after_cut(seed), device) for seed in range(12)] == [[1]] * 12


@pytest.mark.parametrize("durability", ["sync", "snapshots"])
def test_a_failed_sync_of_the_directory_heals(start, disk, device, durability):
    _, db = serving(start, "--durability", durability)
    db.snapshot()
    disk.rule(Action.FAIL, Call.SYNC, ".")
    with pytest.raises(OutcomeUnknown, match="cannot sync it"):
        db.drop_table("t")
    if durability == "sync":
        with pytest.raises(StorageError, match="cannot sync its data directory"):
            put(db, 2)
    assert sorted(contents(db.table("t"))) == keys_in(disk.after_cut(), device) == [1]
    disk.rule(Action.PASS, Call.SYNC, ".")
    until(disk.hits)  # The server tries again by itself.
    put_when_healed(db, 3)
    db.snapshot()
    assert keys_in(disk.after_cut(), device) == [1, 3]


def publish(db, number):
    with db.publish(f"release-{number}") as draft:
        draft.load("t", np.full((1, 2), number), keys=[number])


CHANGES = {
    "snapshot": lambda db, _: db.snapshot(),
    "create": lambda db, number: db.create_table(f"new-{number}", dim=1),
    "load": lambda db, number: db.load("t", np.ones((1, 2)), keys=[number], replace=True),
    "publish": publish,
    "rollback": lambda db, _: db.rollback(db.releases()[0].name),
    "drop": lambda db, _: db.drop_table("spare"),
}


def summary(db):
    """Summarise the server's contents, much more quickly than `dump` does."""
    status = db._status()
    names = [table.name for table in status.tables]
    return status.version, status.release, names, db.table("t").lookup(range(200)).found.tobytes()


def summary_of(data, device):
    with hotrows_server.open(data, device=device) as db:
        return summary(db)


@pytest.mark.parametrize("manifest", [[], ["appending"]], ids=["replaced", "appended to"])
def test_any_one_call_of_any_change_may_fail(start, disk, device, manifest):
    """The change then applies or says that it did not, and the disk agrees with the server."""
    # With no background flush, every call on the disk belongs to the change.
    server, db = serving(start, changes=["hurried", "never_flushing", *manifest])
    db.create_table("spare", dim=1)
    numbers = itertools.count(10)
    for kind, change in CHANGES.items():
        for skip in range(100):
            put_when_healed(db, number := next(numbers))
            # The first change after a failure replaces the manifest, so this makes one.
            db.create_table("passing", dim=1)
            db.drop_table("passing")
            before = summary(db)
            assert summary_of(disk.after_cut(number), device) == before, (kind, skip)
            error = (ENOSPC, EIO)[skip % 2]
            disk.rule(Action.FAIL, Call.CHANGE & ~Call.UNLINK, skip=skip, times=1, error=error)
            try:
                change(db, number)
            except (StorageError, OutcomeUnknown) as failure:
                assert ("no space", "input/output error")[skip % 2] in str(failure)
                assert summary(db) == before
            else:
                assert 3 < disk.hits() == skip, f"{kind} passed over an error"
                break
            finally:
                disk.heal()
    assert not differences(dump_of(disk.after_cut(), device), dump(db))
    db.snapshot()
    if manifest:  # The files that earlier lines list stay until then.
        db.close()
        assert server.stop() == 0
    suffixes = sorted(file.suffix for file in disk.path.iterdir())
    # The lock file has no suffix.
    assert suffixes == ["", ".ids", ".json", ".log", ".safetensors"], "failures left files behind"


def test_files_that_cannot_be_removed_go_later(start, disk):
    server, db = serving(start)
    disk.rule(Action.FAIL, Call.UNLINK)
    db.snapshot()
    assert server.reaches("cannot remove old files") and len(list(disk.path.glob("*.log"))) == 2
    disk.heal()
    db.snapshot()
    assert len(list(disk.path.glob("*.log"))) == 1


def test_a_stop_on_a_full_disk_says_so_and_keeps_the_log(start, disk, device):
    server, _ = serving(start, "--durability", "async", changes=["never_flushing"])
    disk.rule(Action.FAIL, Call.CREATE | Call.WRITE, error=ENOSPC)
    assert server.stop() == 1 and "no space" in server.log()
    assert keys_in(disk.after_cut(), device) == [1]


def test_a_full_disk_does_not_keep_a_server_from_starting(start, disk):
    serving(start)[0].kill()
    disk.rule(Action.FAIL, Call.CREATE | Call.WRITE, error=ENOSPC)
    db = start().connect()
    assert contents(db.table("t")) == {1: [1, 1]}
    with pytest.raises(hotrows.StorageError, match="no space"):
        put(db, 2)
