"""These tests check that a change costs no more with many tables, and is as safe as with few."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from simulated_disk import Action, Call
from storage_support import HERE, copy_of, flip, only, open_error, restored

import hotrows_server
from hotrows import OutcomeUnknown, Put
from hotrows_server._store.disk import file_watch
from support import contents, until

# With this many tables, changes are appended to the manifest.
NAMES = [f"table-{number}" for number in range(300)]


def fill(db):
    for name in NAMES:
        db.create_table(name, dim=1)
    for name in NAMES:
        db.write([Put(name, [0], [[1]])])
    db.snapshot()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Return the directory of a stopped server, in which every table has a file."""
    data = tmp_path_factory.mktemp("many") / "data"
    with hotrows_server.open(data, device="cpu", durability="async") as db:
        fill(db)
    return data


@pytest.fixture
def many(stopped, disk):
    disk.path.rmdir()
    copy_of(stopped).rename(disk.path)
    disk.settle()
    return disk.path


def serving(start):
    server = start(changes=["never_flushing"])
    db = server.connect()
    db.create_table("first", dim=1)  # The first change after a start replaces the manifest.
    return server, db


def publish(db):
    with db.publish("r") as draft:
        draft.load(NAMES[1], [[5]], keys=[5])


def save_one_table(db):
    db.table(NAMES[2]).put([6], [[6]])
    db.snapshot()


CHANGES = {
    "create": lambda db: db.create_table("new", dim=1),
    "drop": lambda db: db.drop_table(NAMES[3]),
    "load": lambda db: db.load(NAMES[0], [[4]], keys=[4], replace=True),
    "publish": publish,
    "rollback": lambda db: db.rollback("r"),
    "snapshot": save_one_table,
}


def summary(db):
    return db.tables(), [contents(db.table(name)) for name in NAMES[:3]], db.releases()


def summary_of(data, device):
    with hotrows_server.open(data, device=device) as db:
        return summary(db)


def lines_in(data):
    return (data / "manifest.json").read_bytes().splitlines(keepends=True)


def test_a_change_writes_and_opens_only_what_it_changes(many, start, disk, device):
    _, db = serving(start)
    db.snapshot()
    for kind, change in CHANGES.items():
        before = disk.journal_path.stat().st_size
        disk.rule(Action.PASS, Call.OPEN | Call.CHANGE)
        change(db)
        written = sum(len(record.data) for record in disk.records(before))
        ids = sum(path.stat().st_size for path in many.glob("*.ids")) * (kind == "snapshot")
        assert written - ids < 12_000 and disk.hits() < 50, kind
        assert summary_of(disk.after_cut(), device) == summary(db), kind


def test_creating_tables_writes_in_proportion_to_their_number(start, disk):
    db = start().connect()
    for name in NAMES:
        db.create_table(name, dim=1)
    before = disk.journal_path.stat().st_size
    for number in range(600):
        db.create_table(f"more-{number}", dim=1)
    assert sum(len(record.data) for record in disk.records(before)) < 600 * 1000
    assert len(lines_in(disk.path)) < 600, "the manifest was never replaced"


def test_a_snapshot_of_many_tables_syncs_the_directory_a_few_times(many, start, disk, device):
    _, db = serving(start)
    for name in NAMES:
        db.write([Put(name, [0], [[2]])])
    disk.rule(Action.PASS, Call.SYNC, ".")
    db.snapshot()
    assert disk.hits() < 6
    with hotrows_server.open(disk.after_cut(), device=device) as restarted:
        assert [restarted.table(name)[0].item() for name in NAMES] == [2] * len(NAMES)


def test_a_large_table_is_removed_at_once_and_a_small_one_at_a_stop(many, device):
    with hotrows_server.open(many, device=device) as db:
        db.load("large", np.ones((1000, 100), np.float32))
        db.drop_table("large")
        assert not list(many.glob("*-large.*"))
        db.drop_table(NAMES[0])
        assert len(lines_in(many)) == 2
    assert not list(many.glob(f"*-{NAMES[0]}.*"))
    assert NAMES[0] not in json.loads((many / "manifest.json").read_text())["tables"]


@pytest.mark.parametrize("restarted", [False, True])
def test_the_manuals_backup_has_the_appended_changes(many, device, tmp_path, restarted):
    page = (HERE.parents[1] / "docs/storage.md").read_text().partition("## Back up\n")[2]
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("hotrows snapshot", "")

    def back_up(data):
        (tmp_path / "hotrows-data").symlink_to(data)
        subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)

    with hotrows_server.open(many, device=device) as db:
        for change in CHANGES.values():
            change(db)
        assert len(lines_in(many)) > 5
        if restarted:
            with hotrows_server.open(killed := copy_of(many), device=device):
                back_up(killed)
        else:
            back_up(many)
        assert summary_of(tmp_path / "backup", device) == summary(db)


@pytest.fixture
def killed(many, device):
    """Return what a kill leaves, with appended lines that create tables 'b' and 'c'."""
    with hotrows_server.open(many, device=device) as db:
        for name in "abc":
            db.create_table(name, dim=1)
        return copy_of(many)


def new_tables_in(data, device):
    with hotrows_server.open(copy_of(data), device=device) as db:
        return "".join(sorted(set(db.tables()) - set(NAMES)))


def test_a_manifest_that_has_lost_a_change_is_rejected(killed, device):
    path, (first, second, third) = killed / "manifest.json", map(len, lines_in(killed))
    for length in (first - 1, first, first + 9, first + second, first + second + third - 1):
        with restored(path):
            os.truncate(path, length)
            assert "manifest.json' is damaged" in open_error(killed, device)
    for at in (11, 60, first - 1, first + 20, first + second + 20, -4, -1):
        with restored(path):
            flip(path, at)
            assert "manifest.json' is damaged" in open_error(killed, device)


def test_a_torn_line_is_left_out_and_a_torn_length_loses_nothing(killed, device):
    path, last = killed / "manifest.json", lines_in(killed)[-1].replace(b'"c"', b'"d"')
    for torn in (last[:30], bytes(30) + last[30:]):
        with restored(path) as whole:
            path.write_bytes(whole + torn)
            assert new_tables_in(killed, device) == "abc"
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"%012d" % len(whole), b"%012d" % 9, 1))
    assert new_tables_in(killed, device) == "abc"


def test_a_restart_makes_a_line_durable_whose_sync_failed(many, start, disk, device):
    server, db = serving(start)
    disk.rule(Action.FAIL, Call.SYNC)
    with pytest.raises(OutcomeUnknown, match="cannot sync it"):
        db.drop_table("first")
    server.kill()
    disk.heal()
    assert "first" not in start().connect().tables()
    assert new_tables_in(disk.after_cut(), device) == ""


def test_nothing_is_appended_to_a_damaged_or_linked_manifest(many, device, tmp_path):
    with hotrows_server.open(many, device=device) as db:
        db.create_table("a", dim=1)
        flip(path := many / "manifest.json", 100)
        db.create_table("b", dim=1)
        assert new_tables_in(many, device) == "ab"
        os.link(path, link := tmp_path / "link")
        before = link.read_bytes()
        db.create_table("c", dim=1)
        assert link.read_bytes() == before and new_tables_in(many, device) == "abc"


def test_periodic_checks_take_the_files_in_turns(many, device, monkeypatch):
    counts, states = [], file_watch.FileWatch._states

    def counting(self, names):
        counts.append(len(names := list(names)))
        return states(self, names)

    with hotrows_server.open(many, device=device) as db:
        monkeypatch.setattr(file_watch.FileWatch, "_states", counting)
        until(lambda: len(counts) > 3)
        assert max(counts) < len(NAMES)
        (path := only(many, f"*-{NAMES[-1]}.*")).unlink()
        until(lambda: path.name.encode() not in b"".join(lines_in(many)))
        held = summary(db)
    assert summary_of(many, device) == held
