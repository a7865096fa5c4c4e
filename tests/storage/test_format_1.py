"""These tests open format-1/, the directory that a killed server of format 1 left.

Every later version must open it, so it is never written again. It has a snapshot at version 10, the
release "winter" at 11, and a log of writes 12 and 13.
"""

import itertools
import json
import os
import shutil
import time

import pytest
from simulated_disk import Action, files_in
from storage_support import HERE, copy_of, differences, dump, dump_of, only, version_of

import hotrows_server
from hotrows import SGD, Adagrad, Adam, Conflict, Delete, Put, RowwiseAdagrad, Update
from hotrows_server._native import crc32c
from support import contents, engine_of, until
from tiny_models import times


@pytest.fixture
def old(tmp_path, device):
    data = shutil.copytree(HERE / "format-1", tmp_path / "old")
    with hotrows_server.open(data, device=device) as db:
        yield db


def test_the_fixture_has_its_rows(old):
    assert (version_of(old), old._status().epoch) == (13, 11518508819604885473)
    assert {name: contents(old.table(name)) for name in old.tables()} == {
        "dense": {0: pytest.approx([0.8, 1.8], abs=1e-6), 1: [3, 4], 2: [5, 6], 3: [7, 8]},
        "half": {2**64 - 1: [0.5, -3.5]},
        "int8": {1: [0, 100, 255], 2: [-255, -55, 0]},
        "items": {0: [10, 10], 1: [20, 20], 2: [30, 30]},
        "keyed": {-1: [0.5, 2.5], 2**40: [5, 6]},
        "string": {"café": [0, 1], "ice cap": [2, 3]},
        # Initial rows are not stored, which makes their function part of the format.
        "unwritten": {
            0: [0.20974135398864746, 0.3281956911087036],
            1: [0.3052254915237427, 0.8347549438476562],
        },
    }
    absent = old.table("keyed").lookup(7)
    assert not absent.found and absent.rows.tolist() == [0.08994868397712708, -0.7929784059524536]


def test_the_fixture_has_its_settings(old):
    infos = [old.table(name).info() for name in ("dense", "half", "int8", "keyed", "string")]
    assert [(i.num_rows, i.key_type, i.dtype, i.optimizer, i.steps) for i in infos] == [
        (4, "int64", "float32", Adam(lr=0.1), 2),
        (None, "uint64", "float16", RowwiseAdagrad(lr=1), 1),
        (None, "int64", "int8", SGD(), 0),
        (None, "int64", "float32", Adagrad(lr=0.5), 1),
        (None, "string", "bfloat16", SGD(lr=0.5), 1),
    ]
    assert (infos[1].placement, infos[1].cache_bytes) == ("host", 4096)


def test_training_goes_on_from_its_optimizer_state(old):
    old.write(
        [
            Update("dense", [0], [[-1, 2]]),
            Update("keyed", [-1], [[4, -4]]),  # Both of these had a gradient of size 3 before.
            Update("half", [2**64 - 1], [[4, 4]]),
        ]
    )
    assert old.table("dense")[0] == pytest.approx([0.773801, 1.703221], abs=1e-6)
    assert old.table("keyed")[-1] == pytest.approx([0.1, 2.9], abs=1e-6)
    assert contents(old.table("half")) == {2**64 - 1: pytest.approx([-0.3, -4.3], abs=4e-3)}


def test_the_fixture_remembers_its_write_ids(old):
    logged = [
        Update("dense", [0], [[1, 1]]),
        Put("int8", [2], [[-255, -55, 0]]),
        Delete("string", ["gone"]),
    ]
    assert old.write([Update("keyed", [-1], [[3, -3]])], write_id="saved") == 4
    assert old.write(logged, write_id="logged") == 12
    assert version_of(old) == 13


def test_its_write_ids_compare_as_they_did(old, tmp_path, device):
    """Format 1 did not compare values, whether the id is in its file of ids or in its log."""
    saved = [Update("keyed", [-1], [[9, 9]])]
    logged = [
        Update("dense", [0], [[9, 9]]),
        Put("int8", [2], [[9] * 3]),
        Delete("string", ["gone"]),
    ]
    old.snapshot()
    with hotrows_server.open(copy_of(tmp_path / "old"), device=device) as upgraded:
        for db in (old, upgraded):
            assert (db.write(saved, write_id="saved"), db.write(logged, write_id="logged")) == (
                4,
                12,
            )
            with pytest.raises(Conflict) as caught:
                db.write([Update("keyed", [5], [[3, -3]])], write_id="saved")
            assert (caught.value.version, version_of(db)) == (4, 13)


def test_a_generated_id_that_format_1_stored_is_found(data, device):
    step = [Update("t", [0], [[1]])]
    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=1, optimizer=SGD(lr=1))
        version = db.write(step, write_id="hotrows-auto-1")
        records = engine_of(db).save_write_ids(version)[0].copy()
    records[24:28] = 0  # Format 1 had zeros where an id's kind now is.
    with hotrows_server.open(device=device) as db:
        engine_of(db).restore_write_ids(1, records, [None, None])
        table = db.create_table("t", dim=1)
        assert db.write(step, write_id="hotrows-auto-1") == version and len(table) == 0


def test_its_release_can_be_rolled_back(old):
    (release,) = old.releases()
    assert (release.name, release.version, release.tables) == ("winter", 11, ("items",))
    assert old.rollback("winter") == 14
    assert contents(old.table("items")) == {0: [1, 1], 1: [2, 2]}


def manifest_in(data):
    return json.loads((data / "manifest.json").read_text())


def test_it_is_served_read_only_with_its_log(start, disk, old):
    shutil.copytree(HERE / "format-1", disk.path, dirs_exist_ok=True)
    assert not differences(dump(start("--read-only").connect()), dump(old))
    assert files_in(disk.path) == files_in(HERE / "format-1")


def test_new_writes_go_to_a_new_log_under_format_2(old, tmp_path, device):
    old.table("keyed").put([5], [[1, 2]])
    killed = copy_of(tmp_path / "old")
    manifest = manifest_in(killed)
    first, second = ((killed / log["name"]).read_bytes() for log in manifest["logs"])
    assert (manifest["format"], second[:4]) == (2, b"HRL2")
    assert first == only(HERE / "format-1", "*.log").read_bytes()
    assert not differences(dump_of(killed, device), dump(old))


def test_a_crash_at_any_point_of_the_upgrade_loses_nothing(start, disk, old, device):
    def rows(db):
        return version_of(db), {name: contents(db.table(name)) for name in db.tables()}

    shutil.copytree(HERE / "format-1", disk.path, dirs_exist_ok=True)
    disk.settle()
    disk.rule(Action.HOLD, during="recovery")
    server, seen = start(changes=["never_flushing"]), []
    for call in itertools.count():
        until(lambda: disk.hits() > 1 or " ready\n" in server.log())
        with disk.between_calls():
            killed = copy_of(disk.path)
        for left in (killed, disk.after_cut(call)):
            if (files := files_in(left)) not in seen:
                seen.append(files)
                manifest = manifest_in(left)
                assert manifest["format"] == len(manifest["logs"])
                with hotrows_server.open(left, device=device) as db:
                    assert rows(db) == rows(old)
        if " ready\n" in server.log():
            break
        disk.rule(Action.HOLD, during="recovery", skip=1)  # This lets one more call through.
    assert call > 8


def as_format_1(data):
    """Rewrite the manifest of a directory without logs as format 1 would have had it."""
    fields = manifest_in(data) | {"format": 1}
    del fields["checksum"], fields["replaced_tables"], fields["replaced_models"]
    del fields["forgotten_named_age"]
    body = json.dumps(fields).encode()[:-1]
    (data / "manifest.json").write_bytes(b'%b, "checksum": %d}\n' % (body, crc32c(body)))


@pytest.mark.parametrize("since", ["nothing", "written", "loaded", "created", "model loaded"])
def test_what_replaced_a_release_is_worked_out_from_its_files(data, device, since):
    def opened():
        return hotrows_server.open(data, device=device, durability="snapshots")

    with opened() as db:
        db.load("t", [[0]])
        with db.publish("r") as draft:
            draft.load("t", [[1]])
            draft.load_model("m", times(2))
        if since == "written":  # The file that a snapshot makes of it could also be a load's.
            db.table("t").put([0], [[2]])
        db.snapshot()
        if since == "loaded":
            db.load("t", [[3]], replace=True)
        elif since == "created":
            db.drop_table("t")
            db.create_table("t", dim=1)
        elif since == "model loaded":
            db.load_model("m", times(3), replace=True)
            os.utime(only(data, "*.onnx"), (time.time(),) * 2)  # Files have a coarser clock.
    as_format_1(data)
    with opened() as db:
        if since != "nothing":
            with pytest.raises(Conflict, match="would destroy (table 't'|model 'm'), which"):
                db.rollback("r")
        db.rollback("r", force=since != "nothing")
        assert (contents(db.table("t")), db.models()) == ({0: [0]}, [])
