"""These tests check which shard holds each key, and which sets of servers a client accepts."""

import json
import multiprocessing
import pickle
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import xxhash
from onnx import helper
from shard_support import alone, command, keys_for, state_of

import hotrows
from examples.local_server import LocalShards
from hotrows import InvalidRequest, Lookup
from hotrows._common.shard_rules import owners_of
from hotrows._common.strings import strings
from hotrows_server._store.shard_identity import ShardIdentity
from support import ROOT, T, make, metric, rows_of


def documented(key, count):
    block = re.search(r"```py\n(def shard_of.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)
    exec(block[1], names := {})
    return names["shard_of"](key, count)


@pytest.mark.parametrize("count", [2, 3, 4, 7, 256])
def test_the_hash_is_the_documented_one(count):
    numbers = keys_for("int64", 50)[1]
    assert owners_of(numbers, count, dense=False).tolist() == [
        documented(key, count) for key in numbers.tolist()
    ]
    words = keys_for("string", 50)[1].tolist()
    assert owners_of(strings(words), count, dense=False).tolist() == [
        documented(word, count) for word in words
    ]
    assert (owners_of(np.arange(1000), count, dense=True) == np.arange(1000) % count).all()


def test_the_hash_never_changes():
    assert owners_of(np.array([0, 1, 42, -1, 2**32]), 256, dense=False).tolist() == [
        0,
        86,
        167,
        180,
        216,
    ]
    assert xxhash.xxh3_64_intdigest(b"") == 0x2D06800538D394C2


@pytest.mark.parametrize("stride", [1, 3, 2**32])
def test_keys_with_a_pattern_spread_evenly(stride):
    counts = np.bincount(owners_of(np.arange(30_000) * stride, 3, dense=False))
    assert np.abs(counts - 10_000).max() < 400


@pytest.mark.parametrize("kind", ["dense", "int64", "string"])
def test_a_server_has_its_own_keys_and_rejects_others(shards, split, kind):
    options, keys = keys_for(kind, 100)
    split.create_table("t", dim=1, **options).put(keys, np.ones((100, 1)))
    owners = owners_of(strings(keys) if kind == "string" else keys, 3, dense=kind == "dense")
    with alone(shards.address[1]) as one:
        table, before = (
            one.table("t"),
            metric(shards.servers[1], "hotrows_misrouted_requests_total"),
        )
        assert len(table) == (owners == 1).sum() and (table[keys[owners == 1]] == 1).all()
        foreign = keys[owners == 2][:1]
        for call in (table.lookup, lambda ids: table.put(ids, [[5]])):
            with pytest.raises(
                InvalidRequest, match="belongs to shard 2, and this is shard 1 of 3"
            ):
                call(foreign)
    assert metric(shards.servers[1], "hotrows_misrouted_requests_total") == before + 2
    assert (split.table("t")[keys] == 1).all()


def test_a_dense_table_takes_its_share_of_memory(shards, split):
    table = split.create_table("t", dim=16, num_rows=3001, optimizer=hotrows.Adam())
    table.update([0, 1, 2], np.ones((3, 16)))
    parts = [status.tables[0] for status in split._shard_statuses().values()]
    assert [part.row_bytes for part in parts] == [1001 * 64, 1000 * 64, 1000 * 64]
    assert [part.state_bytes for part in parts] == [1001 * 128, 1000 * 128, 1000 * 128]
    assert (table.info().size, table.info().steps, table.info().row_bytes) == (3001, 1, 3001 * 64)


@pytest.mark.parametrize("placement", ["device", "host"])
def test_a_table_may_have_fewer_rows_than_shards(split, placement, tmp_path):
    table = make(split, [[1, 2]], optimizer=hotrows.Adagrad(lr=1), placement=placement)
    table.update([0], [[1, -1]])
    assert rows_of(table) == [[0, 3]]
    assert table.search([1, 1], k=2).keys.tolist() == [[0, -1]]
    table.export(tmp_path / "t.safetensors", state=True)
    assert rows_of(split.load("again", tmp_path / "t.safetensors")) == [[0, 3]]


def test_the_order_of_the_list_does_not_matter(shards, split):
    version = make(split).lookup([]).version
    with hotrows.connect(tuple(reversed(shards.address))) as db:
        assert rows_of(db.table("T")) == T and db.table("T").lookup([0]).version == version
        assert repr(db) == repr(split)


def test_invalid_address_lists_are_rejected(shards, split, server):
    a, b, c = shards.address
    split.wait_ready()
    with LocalShards(3, "--device", "cpu") as other:
        cases = {
            "leads to shards 0 and 2 of 3, and not to shard 1": [a, c],
            "leads to shard 1 of 3, and not to shards 0 and 2": b,
            "not one cluster: .* is a server with whole tables": [a, b, c, server.address],
            "not one cluster: .* no name yet; .*--cluster": [a, b, other.address[2]],
            "lead to the same server": [a, b, c, a.replace("127.0.0.1", "localhost")],
        }
        for message, addresses in cases.items():
            with hotrows.connect(addresses) as db, pytest.raises(InvalidRequest, match=message):
                db.tables()
        assert state_of(other.address[2]).cluster == ""
        with hotrows.connect(other.address) as db:
            db.wait_ready()
        mixed = hotrows.connect([a, b, other.address[2]])
        with mixed, pytest.raises(InvalidRequest, match="cluster 'auto-.*, and .* cluster 'auto-"):
            mixed.tables()
    for addresses, message in (
        ([], "from 1 to 256"),
        (f"{a},{b}", "as a list"),
        ([a, a], "twice"),
        ([a, 7], "must be like"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            hotrows.connect(addresses)


def test_a_list_of_one_is_that_server(server):
    with hotrows.connect([server.address]) as db:
        assert isinstance(make(db).lookup([0]).version, int)


def test_compute_and_models_are_rejected_with_the_reason(shards, split):
    make(split)
    with alone(shards.address[0]) as one:
        for call in (
            lambda: split.compute("Relu", Lookup("T", [0])),
            lambda: split.load_model("m", helper.make_model(helper.make_graph([], "g", [], []))),
            lambda: split.model("m"),
            lambda: one.compute("Relu", [1.0]),
        ):
            with pytest.raises(InvalidRequest, match="need their rows on one GPU"):
                call()
    assert split.models() == []


def test_handles_go_to_other_processes(split):
    table = make(split)
    assert rows_of(pickle.loads(pickle.dumps(table))) == T
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(rows_of, table).result() == T


FORKED = """
import os, sys, hotrows
table = hotrows.connect(sys.argv[1:]).table("T")
table.put([0, 1, 2], table[[0, 1, 2]])
if os.fork() == 0:
    table.put([0, 1, 2], table[[0, 1, 2]] + 1)
    os._exit(0)
os.wait()
print(table[[0, 1, 2]].tolist())
"""


def test_a_client_outlives_a_fork(shards, split):
    make(split)
    program = [sys.executable, "-c", FORKED, *shards.address]
    done = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[[2.0, 3.0], [4.0, 5.0], [6.0, 7.0]]\n", done.stderr


def test_a_closed_client_says_so(shards):
    for used in (False, True):
        with hotrows.connect(shards.address) as db:
            if used:
                db.tables()
        with pytest.raises(hotrows.Unavailable, match="closed"):
            db.tables()


def test_a_scan_on_a_closed_client_does_not_wait(shards):
    with hotrows.connect(shards.address, timeout=None) as db:
        table = make(db)
    with pytest.raises(hotrows.Unavailable, match="closed"):
        table.to_numpy()


def test_the_commands_take_a_list(shards, split, tmp_path):
    make(split)
    everywhere = {"HOTROWS_SERVER": ",".join(shards.address), "HOTROWS_TIMEOUT": "60"}
    status = json.loads(command("status", "--json", **everywhere).stdout)
    assert [each["address"] for each in status["shards"]] == shards.address
    assert [each["tables"][0]["size"] for each in status["shards"]] == [2, 1, 1]
    assert status["tables"][0]["size"] == 4
    assert tuple(status["version"]) == split.table("T").lookup([]).version
    assert re.search(f"2/3 +{shards.address[2]}", command("status", **everywhere).stdout)
    assert "one shard alone" in command("status", "--server", shards.address[1]).stdout
    assert "as of version (" in command("export", "T", tmp_path / "t.npy", **everywhere).stdout
    assert np.load(tmp_path / "t.npy").tolist() == T


@pytest.mark.parametrize("shard", ["3/3", "1", "-1/2", "0/257", "0/0", "\u0661/\u0662"])
def test_a_bad_shard_identity_is_rejected(shard):
    with pytest.raises(InvalidRequest, match="--shard must be I/N"):
        ShardIdentity.parse(shard, None)


@pytest.mark.parametrize("reached", [0, 2])
def test_a_reused_id_changes_no_shard_even_if_some_missed_its_first_write(shards, split, reached):
    table, name = split.create_table("T", dim=1, num_rows=3), f"reached shard {reached}"
    with alone(shards.address[reached]) as one:
        version = one.write([hotrows.Put("T", [reached], [[100]])], write_id=name)
    with pytest.raises(hotrows.Conflict) as caught:
        split.write([hotrows.Put("T", [0, 1, 2], [[200]] * 3)], write_id=name)
    assert caught.value.version == tuple(version * (shard == reached) for shard in range(3))
    assert table[[0, 1, 2]].sum() == 100
