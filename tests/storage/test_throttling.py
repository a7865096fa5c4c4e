"""These tests check that large files are written and freed in steps, and that nothing is lost."""

import os
import time

import numpy as np
import pytest

import hotrows_server
from hotrows_server import _native
from hotrows_server._store import host_copy
from hotrows_server._store.disk import throttling

STEP = 16 << 10
CONTENTS = os.urandom(5 * STEP + 1)


def test_a_snapshot_gives_the_disk_only_two_small_writes_at_a_time(data, device, monkeypatch):
    rows, running, totals = np.random.default_rng(0).random((4000, 64), np.float32), [], []

    def write_back(fd, at, size):
        running.append(size)
        totals.append(sum(running))
        time.sleep(0.002)
        running.remove(size)
        return 0

    with hotrows_server.open(data, device=device) as db:
        db.create_table("t", dim=64, num_rows=len(rows)).put(np.arange(len(rows)), rows)
        monkeypatch.setattr(host_copy, "CHUNK_BYTES", 4 * STEP)
        monkeypatch.setattr(throttling, "_WRITE_BYTES", STEP)
        monkeypatch.setattr(_native, "write_back", write_back)
        db.snapshot()
    assert len(totals) > 50 and max(totals) <= 2 * STEP
    with hotrows_server.open(data, device=device) as db:
        assert (db.table("t")[np.arange(len(rows))] == rows).all()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(throttling, "_FREE_BYTES", STEP)
    (tmp_path / "file").write_bytes(CONTENTS)
    return tmp_path / "file"


def remove(file):
    fd = os.open(file, os.O_PATH)
    file.unlink()
    throttling.close_removed_file(fd)


def test_a_removed_file_is_freed_in_steps(file, monkeypatch):
    truncate, sizes = os.ftruncate, []

    def watched(fd, size):
        truncate(fd, size)
        sizes.append(os.fstat(fd).st_size)

    monkeypatch.setattr(os, "ftruncate", watched)
    remove(file)
    assert sizes == [count * STEP for count in (5, 4, 3, 2, 1, 0)]


def test_a_removed_file_keeps_its_contents_in_a_backup(file):
    os.link(file, backup := file.with_name("backup"))
    remove(file)
    assert backup.read_bytes() == CONTENTS


def test_a_removed_file_keeps_its_contents_for_a_program_that_is_reading_it(file):
    with file.open("rb") as reader:
        remove(file)
        assert reader.read() == CONTENTS


def test_removing_a_symbolic_link_leaves_its_target_alone(file):
    (link := file.with_name("link")).symlink_to(file)
    remove(link)
    assert file.read_bytes() == CONTENTS
