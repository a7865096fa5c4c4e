"""These tests open format-3/, the directory that a killed server of format 3 left.

Every later version must open it, so it is never written again. Its manifest has appended lines for
a snapshot, a load, a create, a drop and a release, and its log has one write.
"""

import os
import shutil

import pytest
from storage_support import HERE, version_of

import hotrows
import hotrows_server
from support import contents


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(HERE / "format-3", tmp_path / "old")


def test_the_fixture_has_its_appended_changes(copy, device):
    with hotrows_server.open(copy, device=device) as db:
        assert (version_of(db), db.tables()) == (4, ["created", "items", "saved"])
        assert contents(db.table("saved")) == {1: [1, 2]}
        assert contents(db.table("created")) == {"logged": [5]}
        assert contents(db.table("items")) == {0: [4]}
        db.rollback("winter")
        assert contents(db.table("items")) == {0: [3]}


def test_its_manifest_knows_its_length(copy, device):
    path = copy / "manifest.json"
    os.truncate(path, path.read_bytes().rindex(b"\n", 0, -1) + 1)
    with pytest.raises(hotrows.StorageError, match="had been synced"):
        hotrows_server.open(copy, device=device)
