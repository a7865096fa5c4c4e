"""These tests open format-2/, the directory that a killed server of format 2 left.

Every later version must open it, so it is never written again. It has a snapshot at version 5, and
a log of writes 6 to 8. The tests of format 1 cover what the two formats have in common.
"""

import os
import shutil

import numpy as np
import pytest
from storage_support import HERE, only, version_of

import hotrows_server
from hotrows import Conflict, Pool, Put, StorageError, Update
from support import contents

# The XXH3 hashes of these two are equal.
FIRST, SECOND = "user49688", "r0VQkTEx"
WRITES = {
    "to a dropped table": [Put("numbers", [1], [[9, 9]])],
    "saved": [Put("words", [FIRST, SECOND], [[1, 2], [3, 4]])],
    "hotrows-auto-saved": [Put("numbers", [1], [[5, 6]])],
    "logged": [
        Pool("words", [SECOND, "pad"], lengths=[2], weights=[2, 1], padding_id="pad").backward(
            [[1, 1]], lr=0.5
        ),
        Put("numbers", np.arange(2, 202), np.ones((200, 2))),
    ],
    "hotrows-auto-logged": [Update("numbers", [1], [[1, 1]], lr=1)],
}
VERSIONS = 1, 2, 3, 6, 7


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(HERE / "format-2", tmp_path / "old")


@pytest.fixture
def old(copy, device):
    with hotrows_server.open(copy, device=device) as db:
        yield db


def test_the_fixture_has_its_rows(old):
    assert (version_of(old), old.tables()) == (8, ["items", "numbers", "words"])
    assert contents(old.table("words")) == {FIRST: [1, 2], SECOND: [2, 3]}
    assert contents(old.table("numbers")) == {1: [4, 5]} | {key: [1, 1] for key in range(2, 202)}
    assert contents(old.table("items")) == {0: [3]}


def test_the_fixture_remembers_its_write_ids(old):
    for (name, ops), version in zip(WRITES.items(), VERSIONS, strict=True):
        if name != "to a dropped table":
            assert old.write(ops, write_id=name) == version
    for name, ops, version in (
        ("to a dropped table", WRITES["to a dropped table"], 1),
        ("saved", [Put("words", [FIRST, SECOND], [[1, 2], [3, 5]])], 2),
        ("logged", WRITES["logged"][::-1], 6),
    ):
        with pytest.raises(Conflict) as caught:
            old.write(ops, write_id=name)
        assert caught.value.version == version
    assert version_of(old) == 8


def test_it_knows_what_has_replaced_its_release(old):
    with pytest.raises(Conflict, match="would destroy table 'items'"):
        old.rollback("winter")


def test_its_log_knows_its_length(copy, device):
    log = only(copy, "*.log")
    os.truncate(log, log.stat().st_size - 1)
    with pytest.raises(StorageError, match=log.name):
        hotrows_server.open(copy, device=device)
