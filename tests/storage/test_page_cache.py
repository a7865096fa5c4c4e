"""These tests check that recovery reads ahead, and rewrites only what the disk may not have."""

import mmap
import os

import numpy as np
import pytest
from simulated_disk import Call
from storage_support import only

import hotrows_server
from hotrows_server import _native
from hotrows_server._store import recovery
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.page_cache import reading_tables_ahead
from support import until

MIB = 1 << 20


def cached(path):
    with open(path, "rb") as file:
        return _native.cached_pages(file.fileno(), path.stat().st_size).astype(bool)


def forget(path):
    """Evict from the page cache, as a reboot would."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached(path).any():
        pytest.skip("this file system keeps its pages in memory")


@pytest.mark.parametrize("kept", ["none", "one page", "all"])
def test_an_unsynced_log_is_written_again_where_it_was_cached(start, disk, kept):
    rows = np.random.default_rng(0).random((8, 1024, 256), np.float32)
    server = start("--durability", "async", changes=["never_flushing"])
    table = server.connect().create_table("t", dim=256)
    for number, part in enumerate(rows):
        table.put(np.arange(1024) + 1024 * number, part)
    server.kill()
    log = only(disk.path, "*.log")
    disk.settle()
    if kept != "all":
        forget(log)
    if kept == "one page":
        with open(log, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.pread(file.fileno(), 1, 3 * MIB + 5000)
    before = cached(log)
    assert before.any() == (kept != "none")

    table = start(changes=["never_flushing"]).connect().table("t")
    assert np.array_equal(table[np.arange(8 * 1024)], rows.reshape(-1, 256))
    records = [record for record in disk.records() if record.name == log.name]
    written = np.zeros_like(before)
    for record in records:
        if record.call is Call.WRITE:
            end = record.at + len(record.data)
            written[record.at // mmap.PAGESIZE : -(-end // mmap.PAGESIZE)] = True
    assert written[before].all()
    assert written.mean() <= {"none": 0, "one page": 0.5, "all": 1}[kept]
    assert records[-1].call is Call.SYNC  # The drive has a cache of its own.


def test_pages_count_as_cached_where_that_cannot_be_told(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(mmap.PAGESIZE + 1))
    with open(path, "ab") as unreadable:
        assert _native.cached_pages(unreadable.fileno(), mmap.PAGESIZE + 1).tolist() == [1, 1]
        assert _native.cached_pages(unreadable.fileno(), 0).tolist() == []


@pytest.fixture
def saved(data):
    """Return the files of two tables of 16 MiB, evicted from the page cache."""
    with hotrows_server.open(data, device="cpu", durability="snapshots") as db:
        for name in "ab":
            db.create_table(name, dim=256, num_rows=16384).put([0], np.ones((1, 256)))
    paths = [only(data, f"*-{name}.safetensors") for name in "ab"]
    for path in paths:
        forget(path)
    directory = Directory(data)
    yield directory, *paths
    directory.close()


def test_tables_are_read_ahead(saved):
    directory, first, second = saved
    with reading_tables_ahead(directory):
        until(lambda: cached(second).all())
    assert cached(first).all()


def test_no_more_is_read_ahead_than_memory_can_keep(saved, monkeypatch):
    directory, first, second = saved
    monkeypatch.setattr(_native, "host_free_bytes", lambda: 2 * first.stat().st_size)
    with reading_tables_ahead(directory):
        until(lambda: cached(first).all())
    assert not cached(second).any()


def test_the_log_is_read_ahead_of_its_replay(start, disk, monkeypatch):
    rows = np.random.default_rng(0).random((4096, 256), np.float32)
    server = start()
    server.connect().create_table("t", dim=256).put(np.arange(4096), rows)
    server.kill()
    log = only(disk.path, "*.log")
    forget(log)
    replay = recovery._replay

    def replay_late(*arguments):
        until(lambda: cached(log).all())
        return replay(*arguments)

    monkeypatch.setattr(recovery, "_replay", replay_late)
    with hotrows_server.open(disk.path, device="cpu") as db:
        assert np.array_equal(db.table("t")[np.arange(4096)], rows)
