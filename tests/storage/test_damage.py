"""These tests cover files that are torn, damaged, missing, of a newer format or foreign."""

import contextlib
import json
import os
import re
import shutil

import numpy as np
import pytest
from simulated_disk import SECTOR
from storage_support import (
    copy_of,
    differences,
    dump,
    dump_of,
    flip,
    follow_advice,
    keys_in,
    only,
    open_error,
    restored,
    zero,
)

import hotrows_server
from hotrows import Adam, Put, StorageError
from hotrows_server._native import crc32c, join_crc32c
from hotrows_server._store import maintenance
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES
from support import contents, until

A, B, C = 1, 2, 3
DIM = 300  # So that a record spans sectors.


@pytest.fixture(autouse=True)
def never_flushing(monkeypatch):
    monkeypatch.setattr(maintenance, "_FLUSH_SECONDS", 3600)


def put(db, key):
    db.write([Put("t", [key], np.full((1, DIM), 0.1))], write_id=str(key))


def logged(data, device, keys, durability="sync"):
    """Return what a power cut can leave after these writes, its log, and where each record starts.

    The log's header knows of none of the writes, so the records alone tell a tear from damage.
    """
    with hotrows_server.open(data, device=device, durability=durability) as db:
        db.create_table("t", dim=DIM, exist_ok=True)
        starts, header = [], only(data, "*.log").read_bytes()[:FILE_HEADER_BYTES]
        for key in keys:
            starts.append(only(data, "*.log").stat().st_size)
            put(db, key)
        killed = copy_of(data)
    with (log := only(killed, "*.log")).open("r+b") as file:
        file.write(header)
    return killed, log, starts


@pytest.mark.parametrize("cut", [3, 600, 4 * DIM + 50])
def test_a_torn_write_is_left_out(data, device, cut, caplog):
    killed, log, _ = logged(data, device, [A, B])
    os.truncate(log, log.stat().st_size - cut)
    killed, _, _ = logged(killed, device, [C])
    assert f"{log.name} ends in" in caplog.text
    assert keys_in(killed, device) == [A, C]


@pytest.mark.parametrize("before_boundary", [0, 1, 3, 4, 5, 8, 9, 43, 44, 47, 48, 49])
def test_any_lost_sector_of_a_write_is_a_tear_wherever_it_starts(data, device, before_boundary):
    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=DIM)
        padding = db.create_table("padding", dim=1, key_type="string")
        log = only(data, "*.log")
        header = log.read_bytes()[:FILE_HEADER_BYTES]
        put(db, A)
        # A write with a key of the right length moves the next record to where it is wanted.
        first = log.stat().st_size
        padding.put(["k" * 200], [[1]])
        second = log.stat().st_size
        more = -(second + (second - first) + before_boundary) % SECTOR
        padding.put(["k" * (200 + more)], [[1]])
        start = log.stat().st_size
        assert -start % SECTOR == before_boundary
        put(db, B)
        killed = copy_of(data)
    written = header + only(killed, "*.log").read_bytes()[FILE_HEADER_BYTES:]
    for sector in range(start - start % SECTOR, len(written), SECTOR):
        torn, lost = bytearray(written), slice(max(start, sector), sector + SECTOR)
        torn[lost] = bytes(len(torn[lost]))
        only(copy := copy_of(killed), "*.log").write_bytes(torn)
        assert keys_in(copy, device) == [A]
    (log := only(killed, "*.log")).write_bytes(written)
    flip(log, start)
    assert f"offset {start} " in open_error(killed, device)


def test_damage_inside_the_log_is_rejected(data, device):
    killed, log, (_, b, c) = logged(data, device, [A, B, C])
    for at in [*range(b, b + 48, 4), b + 600, c - 1]:  # Each field of the header, and the request.
        with restored(log):
            flip(log, at)
            assert re.search(rf"{log.name}' is damaged.* offset {b} ", open_error(killed, device))
    flip(log, b + 600)
    follow_advice(open_error(killed, device))
    assert keys_in(killed, device) == [A]


def test_a_changed_bit_in_the_last_write_is_not_taken_for_a_tear(data, device):
    killed, log, (_, b) = logged(data, device, [A, B])
    for at in [*range(b, b + 48, 4), b + 600]:
        with restored(log):
            flip(log, at)
            assert f"offset {b} " in open_error(killed, device)


def test_a_writes_own_zeros_are_not_taken_for_a_tear(data, device):
    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=512).put([1], np.eye(1, 512))
        killed = copy_of(data)
    flip(log := only(killed, "*.log"), log.stat().st_size - 30)
    assert "offset 48 " in open_error(killed, device)


def test_a_server_leaves_alone_what_is_put_in_its_directorys_place(data, device):
    with hotrows_server.open(data, device=device) as db:
        table = db.load("t", [[1]], keys=[A])
        backup = copy_of(data)
        table.put([B], [[2]])
        moved = data.rename(data.with_name("moved"))
        backup.rename(data)
    assert (keys_in(data, device), keys_in(moved, device)) == ([A], [A, B])


def test_a_server_whose_directory_is_removed_stops_taking_changes(data, device):
    def is_refused():
        try:
            table.put([A], [[1]])
        except StorageError as error:
            return "has been removed" in str(error)

    db = hotrows_server.open(data, device=device)
    table = db.load("t", [[1]], keys=[A])
    table.put([A], [[1]])
    while data.exists():  # The server may replace a file before the last one has gone.
        shutil.rmtree(data, ignore_errors=True)
    until(is_refused)
    assert contents(table) == {A: [1]}
    with pytest.raises(StorageError, match="have been removed"):
        db.close()


@pytest.mark.parametrize("pattern", ["*-idle.safetensors", "*-t.safetensors", "*.ids", "*.log"])
def test_a_file_that_is_removed_under_a_server_is_written_again(data, device, pattern, caplog):
    def takes_a_write():
        with contextlib.suppress(StorageError):
            return table.put([C], [[3]])

    with hotrows_server.open(data, device=device) as db:
        db.load("idle", [[9]])
        table = db.load("t", [[1]], keys=[A])
        db.snapshot()
        table.put([B], [[2]])
        (path := only(data, pattern)).unlink()
        until(lambda: path.name not in (data / "manifest.json").read_text())
        until(takes_a_write)
        assert f"{path.name}' is missing" in caplog.text
        until(lambda: len(list(data.glob("*.*"))) == 5)  # The old files are gone.
        killed, held = copy_of(data), dump(db)
    assert not differences(dump_of(killed, device), held)
    assert keys_in(killed, device) == [A, B, C]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("then", ["stop", "snapshot", "publish"])
def test_nothing_relies_on_a_file_that_has_just_been_lost(data, device, harm, then):
    with hotrows_server.open(data, device=device) as db:
        db.load("t", [[1]], keys=[A])
        harm(only(data, "*.safetensors"))
        if then == "snapshot":
            db.snapshot()
            data = copy_of(data)
        elif then == "publish":
            with db.publish("r") as draft:
                draft.load("t", [[2]], keys=[B])
            db.rollback("r")
    assert keys_in(data, device) == [A]


def test_writes_are_rejected_until_a_lost_file_is_written_again(data, device, monkeypatch):
    with hotrows_server.open(data, device=device) as db:
        table = db.load("t", [[1]], keys=[A])
        table.put([B], [[2]])
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "space", lambda _: (0, 1))
            (log := only(data, "*.log")).unlink()
            with pytest.raises(StorageError, match="no space"):
                db.snapshot()
            with pytest.raises(StorageError, match=f"has lost its file {log.name}"):
                table.put([4], [[4]])
        db.snapshot()
        table.put([C], [[3]])
    assert keys_in(data, device) == [A, B, C]


@pytest.mark.parametrize("harm", [os.unlink, lambda p: os.truncate(p, 9), lambda p: flip(p, -1)])
def test_damage_to_the_previous_set_fails_only_the_rollback(data, device, harm):
    with hotrows_server.open(data, device=device) as db:
        db.load("t", [[1]], keys=[A])
        previous = only(data, "*.safetensors")
        with db.publish("r") as draft:
            draft.load("t", [[2]], keys=[B])
    harm(previous)
    with hotrows_server.open(data, device=device) as db:
        with pytest.raises(StorageError, match=previous.name):
            db.rollback("r")
        db.table("t").put([C], [[3]])
    assert keys_in(data, device) == [B, C]


def test_a_sector_of_zeros_is_a_tear_only_in_what_was_not_synced(data, device):
    killed, log, (_, b, c) = logged(data, device, [A, B, C])
    in_b, in_c = ((start // SECTOR + 1) * SECTOR for start in (b, c))
    with restored(log):
        zero(log, in_b, in_b + SECTOR)
        assert f"offset {b} " in open_error(killed, device)
    zero(log, in_c, in_c + SECTOR)
    assert keys_in(killed, device) == [A, B]


@pytest.fixture
def used(data, device):
    """Return a directory with every kind of file, and its contents."""
    with hotrows_server.open(data, device=device) as db:
        table = db.create_table("t", dim=DIM, optimizer=Adam())
        table.update([A, B], np.ones((2, DIM)))
        put(db, A)
        db.snapshot()
        put(db, C)
        return copy_of(data), dump(db)


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors", "*.ids", "*.log"])
def test_a_missing_or_damaged_file_is_rejected_by_name(used, device, pattern):
    data, held = used
    path = only(data, pattern)
    (data / "000000000099.log").write_bytes(b"Not listed, but perhaps all that is left.")
    with restored(path):
        path.unlink()
        assert path.name in open_error(data, device)
    size = path.stat().st_size
    # In a table's file, the header is followed by 16 bytes of keys, the state and the rows.
    for at in {0, 7, 12, min(4096, size - 9), size * 2 // 3, size - 3}:
        with restored(path):
            flip(path, at)
            assert f"{path.name}' is damaged" in open_error(data, device)
    for length in [0] if pattern == "*.log" else [0, size // 2, size + 1]:
        with restored(path):
            os.truncate(path, length)
            assert f"{path.name}' is damaged" in open_error(data, device)
    assert not differences(dump_of(data, device), held)


def test_a_newer_format_is_rejected(used, device):
    data, _ = used
    (data / "manifest.json").write_text(json.dumps({"format": 4, "anything": "else"}))
    assert re.search("is of format 4, .* up to 3; upgrade hotrows", open_error(data, device))


def test_leftovers_are_removed_and_foreign_files_are_not(used, device):
    data, held = used
    foreign = ["notes.txt", "1.log", "items.safetensors", "000000000001.log.bak", ".hidden"]
    leftovers = ["000000000098.log", "000000000099-t.safetensors", "000000000097.ids"]
    for name in [*foreign, *leftovers, "manifest.json.new"]:
        (data / name).write_text("mine")
    (data / "lost+found").mkdir()
    assert not differences(dump_of(data, device), held)
    assert [(data / name).read_text() for name in foreign] == ["mine"] * len(foreign)
    assert (data / "lost+found").is_dir()
    assert not any((data / name).exists() for name in leftovers)


def test_a_new_directory_may_have_foreign_files(data, device):
    (data / "lost+found").mkdir(parents=True)
    killed, _, _ = logged(data, device, [A])
    assert keys_in(killed, device) == [A] and (killed / "lost+found").is_dir()


def test_crc32c_gives_the_known_answers():
    known = {  # All but the first two are RFC 3720's.
        b"": 0,
        b"123456789": 0xE3069283,
        bytes(32): 0x8A9136AA,
        b"\xff" * 32: 0x62A8AB43,
        bytes(range(32)): 0x46DD794E,
        bytes(range(31, -1, -1)): 0x113FDB5C,
    }
    assert {text: crc32c(text) for text in known} == known


def test_crc32c_agrees_with_its_definition_at_any_length_and_alignment():
    text = np.random.default_rng(0).bytes(70_000)
    register, prefixes = 0xFFFFFFFF, [0]
    for byte in text:
        register ^= byte
        for _ in range(8):
            register = register >> 1 ^ 0x82F63B78 * (register & 1)
        prefixes.append(register ^ 0xFFFFFFFF)
    for size in [*range(70), *range(70, len(text), 997)]:
        assert crc32c(text[:size]) == prefixes[size]
        rest = memoryview(text)[size:]
        assert join_crc32c(prefixes[size], crc32c(rest), len(rest)) == prefixes[-1]
