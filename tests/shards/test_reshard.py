"""These tests cover `hotrows reshard`, which splits saved tables among a new number of shards."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from shard_support import alone, command, everything, keys_for

import hotrows
import hotrows_server
from examples.local_server import LocalShards
from hotrows import Adagrad, Adam, Conflict, InvalidRequest, Normal, RowwiseAdagrad, StorageError
from hotrows_server._cli.reshard import copying
from hotrows_server._cli.reshard.copying import reshard

TABLES = {
    "dense": ("dense", {"optimizer": Adam(), "dtype": "float16"}),
    "signed": ("int64", {"optimizer": RowwiseAdagrad(), "placement": "host", "cache_bytes": 4096}),
    "unsigned": ("uint64", {"dtype": "int8"}),
    "words": ("string", {"optimizer": Adagrad()}),
}


def fill(db):
    rng = np.random.default_rng(0)
    for name, (kind, settings) in TABLES.items():
        options, keys = keys_for(kind, 101)
        table = db.create_table(name, dim=5, init=Normal(1), **options, **settings)
        table.put(keys[:80], rng.normal(size=(80, 5)))
        if name != "unsigned":
            table.update(keys[60:], rng.normal(size=(41, 5)))
        if kind != "dense":
            table.delete(keys[10:30])
    db.create_table("empty", dim=1, key_type="string")
    db.create_table("tiny", dim=1, num_rows=1, init=Normal(1))
    db.load("ranked", np.ones((7, 1)))
    with db.publish("next") as draft:
        for name in ("ranked", "added"):
            draft.load(name, np.zeros((8, 1)))


def folders(root, count):
    return [str(root / str(count) / str(index)) for index in range(count)]


def files_in(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in files}


def copy(sources, targets, cluster=None):
    return reshard(list(map(str, sources)), list(map(str, targets)), cluster, print)


def assert_not_served(paths):
    for path in paths:
        with pytest.raises(StorageError, match="a reshard that did not finish; run it again"):
            hotrows_server.open(path, device="cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    with hotrows_server.open(folders(root, 1)[0], device="cpu") as db:
        fill(db)
        whole = everything(db, root)
    copy(folders(root, 1), folders(root, 3))
    return root, whole


@pytest.fixture
def root(original, tmp_path):
    shutil.copytree(original[0], tmp_path / "root")
    return tmp_path / "root"


def test_every_table_comes_through_whole(original, root, device):
    before = files_in(root / "3")
    targets = (f"--to={path}" for path in folders(root, 2))
    done = command("reshard", *reversed(folders(root, 3)), *targets, "--cluster", "new", "--json")
    outcome = json.loads(done.stdout)
    assert (outcome["cluster"], outcome["rows"]["dense"]) == ("new", [51, 50])
    assert files_in(root / "3") == before
    with (
        LocalShards(2, "--device", device, "--cluster", "new", data=root / "2") as shards,
        hotrows.connect(shards.address, timeout=60) as db,
    ):
        assert everything(db, root) == original[1]
        for name, (kind, _) in TABLES.items():
            assert db.table(name).lookup(keys_for(kind, 101)[1][30:80]).found.all()
        db.rollback("next")
        assert "added" not in db.tables() and (db.table("ranked").to_numpy()[1] == 1).all()
        rolled_back = everything(db, root)
    assert copy(folders(root, 2), folders(root, 4)).cluster == "new"
    copy(folders(root, 4), [root / "whole"])
    with hotrows_server.open(root / "whole", device=device) as db:
        assert everything(db, root) == rolled_back


def test_invalid_reshards_are_rejected(root):
    three, new = folders(root, 3), [root / "a", root / "b"]
    copy(three, folders(root, 2))
    (root / "empty").mkdir()
    copy(three, again := [root / f"again-{index}" for index in range(3)], "same")
    copy(again, twice := [root / f"twice-{index}" for index in range(3)])
    (root / "linked").mkdir()
    (root / "linked/reshard-scratch").symlink_to(again[0])
    before = files_in(root)
    for error, message, sources, targets in (
        (InvalidRequest, "lack shard 1", three[::2], new),
        (InvalidRequest, "not one cluster", [*three[:2], folders(root, 2)[0]], new),
        (InvalidRequest, "not one cluster", [*three, *folders(root, 1)], new),
        (InvalidRequest, "the same directory", three, [new[0], f"{new[0]}/../a"]),
        (InvalidRequest, "the same directory", three, [three[0]]),
        (InvalidRequest, "inside the other", three, [f"{three[0]}/new", new[0]]),
        (Conflict, "differ in table", [*twice[:2], again[2]], new),
        (InvalidRequest, "has no manifest", [root / "empty"], new),
        (InvalidRequest, "whole tables already", folders(root, 1), new[:1]),
        (StorageError, "cannot open data directory", [root / "none"], new),
        (Conflict, "is not empty", three, [new[0], folders(root, 2)[0]]),
        (Conflict, "is not empty", three, [root / "linked"]),
    ):
        with pytest.raises(error, match=message):
            copy(sources, targets)
    running = hotrows_server.open(folders(root, 1)[0], device="cpu")
    with running, pytest.raises(Conflict, match="in use"):
        copy(folders(root, 1), new)
    assert files_in(root).keys() == before.keys() and not new[0].exists()


def test_the_directories_of_two_runs_are_not_taken_for_one(root):
    copy(folders(root, 3), [root / "a0", root / "a1"], "named")
    copy(folders(root, 3), [root / "b0", root / "b1"], "named")
    with pytest.raises(Conflict, match="from another reshard"):
        copy(folders(root, 3), [root / "a0", root / "b1"], "named")


def test_models_are_not_left_behind_in_silence(root):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "g", [x], [y])
    with hotrows_server.open(folders(root, 1)[0], device="cpu") as db:
        db.load_model("m", helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]))
    with pytest.raises(InvalidRequest, match=r"holds models \(m\)"):
        copy(folders(root, 1), folders(root, 2))


def test_a_failure_leaves_nothing_and_can_be_tried_again(root, monkeypatch):
    def fail_at_the_second(lease, place, *rest, write=copying._write):
        if place.index:
            raise OSError(28, "No space left on device")
        return write(lease, place, *rest)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(copying, "_write", fail_at_the_second)
        copy(folders(root, 3), folders(root, 2))
    assert not files_in(root / "2")
    assert_not_served(folders(root, 2))
    assert sum(copy(folders(root, 3), folders(root, 2)).rows["dense"]) == 101


@pytest.mark.parametrize("step", ["_write", "write_receipts", "open_to_servers"])
def test_a_reshard_that_is_killed_is_not_served_and_can_be_run_again(original, root, step):
    program = f"""
import os
from hotrows_server._cli.reshard import copying
copying.{step} = lambda *_: os._exit(9)
copying.reshard({folders(root, 3)}, {folders(root, 2)}, None, print)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 9
    assert_not_served(folders(root, 2))
    copy(folders(root, 3), folders(root, 2))
    copy(folders(root, 2), [root / "whole"])
    with hotrows_server.open(root / "whole", device="cpu") as db:
        assert everything(db, root) == original[1]


def test_a_finished_reshard_may_be_run_again_and_keeps_later_writes(root):
    first = copy(folders(root, 3), [root / "whole"])
    with hotrows_server.open(root / "whole", device="cpu") as db:
        db.table("tiny").put([0], [[7]])
    before = files_in(root)
    assert copy(folders(root, 3), [root / "whole"]) == first
    assert files_in(root) == before


def test_a_reshard_is_not_taken_for_finished_once_its_sources_have_changed(root):
    with hotrows_server.open(folders(root, 1)[0], device="cpu") as db:
        db.table("tiny").put([0], [[7]])
    before = files_in(root)
    with pytest.raises(Conflict, match="the old shards have been served since"):
        copy(folders(root, 1), folders(root, 3))
    assert files_in(root) == before


def test_a_damaged_source_is_named(root):
    path = next((root / "3/2").glob("*-dense.safetensors"))
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(StorageError, match=f"{path.name}' is damaged"):
        copy(folders(root, 3), folders(root, 2))
    assert not files_in(root / "2")


def test_a_shards_files_are_not_taken_for_whole_tables(root, local):
    with pytest.raises(InvalidRequest, match="only the part of its table that shard '1/3' has"):
        local.load("t", next((root / "3/1").glob("*-dense.safetensors")))
    with pytest.raises(Conflict, match="holds shard 1/3, not whole tables"):
        hotrows_server.open(root / "3/1", device="cpu")


def test_a_named_write_applies_once_across_reshards(tmp_path):
    step = [hotrows.Update("T", np.arange(6), np.ones((6, 1)))]
    other = [hotrows.Update("T", np.arange(6), np.eye(6)[:, :1])]
    with hotrows_server.open(tmp_path / "whole", device="cpu") as db:
        db.create_table("T", dim=1, num_rows=6, optimizer=hotrows.SGD(lr=1))
        first = db.write(step, write_id="before")
    copy([tmp_path / "whole"], folders(tmp_path, 2))
    with (
        LocalShards(2, "--device", "cpu", data=tmp_path / "2") as shards,
        hotrows.connect(shards.address) as db,
    ):
        assert db.write(step, write_id="before") == (first, first)
        with pytest.raises(Conflict) as caught:
            db.write(other, write_id="before")
        assert caught.value.version == (first, first)
        second, _ = db.write(step, write_id="between")
        with alone(shards.servers[1].address) as one:
            one.write([hotrows.Update("T", [1], [[0]])], write_id="on one shard")
    copy(folders(tmp_path, 2), [tmp_path / "joined"])
    with hotrows_server.open(tmp_path / "joined", device="cpu") as db:
        assert [db.write(step, write_id=name) for name in ("before", "between")] == [first, second]
        with pytest.raises(hotrows.OutcomeUnknown, match="used before a reshard"):
            db.write(step, write_id="on one shard")
        assert db.table("T")[np.arange(6)].tolist() == [[-2]] * 6
