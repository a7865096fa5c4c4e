"""These tests run load, export, snapshot and rollback, and the manual's steps for backups."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import Update
from hotrows_server._cli.main import app
from support import ROOT, T, contents, make, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:table .* but what replaces it")


def run(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False).stdout


def test_a_dry_run_needs_no_server(tmp_path):
    (path := tmp_path / "v.txt").write_text("2 2\nsea 1 2\nice 3 4\n")
    assert "word2vec, 2 rows of dim 2, float32, string keys" in run("load", "t", path, "--dry-run")
    report = json.loads(run("load", "t", path, "--dry-run", "--json"))
    assert (report["found"]["dim"], report["table"]) == (2, None)
    with pytest.raises(hotrows.InvalidRequest, match="--optimizer must be"):
        run("load", "t", path, "--dry-run", "--optimizer", "adam:rate=1")


def test_load_export_and_rollback(server, remote, tmp_path):
    at = "--server", server.address
    (path := tmp_path / "v.csv").write_text("7,1,2\n8,3,4\n")
    with pytest.raises(hotrows.InvalidRequest, match="--key-column '#0', or --no-keys"):
        run("load", "t", path, *at)
    with pytest.raises(hotrows.InvalidRequest, match="place as '#0'"):
        run("load", "t", path, "--key-column", "0", *at)
    assert "2 rows of dim 3, float32, dense" in run("load", "t", path, "--no-keys", *at)
    options = "--key-column", "#0", "--optimizer", "adam:lr=0.5,betas=0.5/0.75", "--replace"
    run("load", "t", path, *options, "--init", "normal:std=1,seed=4", *at)
    info = remote.table("t").info()
    assert (info.optimizer, info.init) == (
        hotrows.Adam(0.5, betas=(0.5, 0.75)),
        hotrows.Normal(1, 4),
    )
    with pytest.raises(hotrows.Conflict, match="pass --replace, or drop it"):
        run("load", "t", path, "--no-keys", *at)
    report = json.loads(run("export", "t", tmp_path / "t.parquet", "--json", *at))
    assert report["version"] == remote._status().version
    with remote.publish("by-command") as draft:
        draft.load("t", T)
    assert "release by-command" in run("status", *at)
    assert "by-command is rolled back" in run("rollback", "by-command", *at)
    back = remote.load("u", tmp_path / "t.parquet")
    assert contents(back) == contents(remote.table("t")) == {7: [1, 2], 8: [3, 4]}
    with pytest.raises(hotrows.InvalidRequest, match="in memory alone"):
        run("snapshot", *at)


def follow(section, folder, server=None, leave_out="hotrows serve|pip install"):
    page = (ROOT / "docs/storage.md").read_text().partition(f"## {section}\n")[2]
    steps = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    # The test starts and stops the servers itself, since it must choose the ports.
    steps = re.sub(rf"(?m)^ *({leave_out}).*", "", steps)
    command = f'hotrows() {{ "{sys.executable}" -m hotrows_server "$@"; }}\n'
    variables = {"HOTROWS_SERVER": server.address, "HOTROWS_TIMEOUT": "60"} if server else {}
    flags = "-c" if "set -e" in steps else "-ec"
    subprocess.run(
        ["bash", flags, command + steps], cwd=folder, env=os.environ | variables, check=True
    )


def test_a_backup_fails_where_it_would_lack_a_file_or_spoil_an_older_one(tmp_path):
    data = tmp_path / "hotrows-data"
    with hotrows_server.open(data, device="cpu") as db:
        db.load("t", T)
    follow("Back up", tmp_path, leave_out="hotrows snapshot")
    older = {path: path.read_bytes() for path in (tmp_path / "backup").iterdir()}
    with hotrows_server.open(data, device="cpu") as db:
        db.load("u", T)
    with pytest.raises(subprocess.CalledProcessError):
        follow("Back up", tmp_path, leave_out="hotrows snapshot")
    assert {path: path.read_bytes() for path in (tmp_path / "backup").iterdir()} == older
    shutil.rmtree(tmp_path / "backup")
    next(data.glob("*-u.safetensors")).unlink()
    with pytest.raises(subprocess.CalledProcessError):
        follow("Back up", tmp_path, leave_out="hotrows snapshot")


def test_back_up_restore_and_upgrade_as_the_manual_says(device, tmp_path, threads):
    (tmp_path / "big-disk").mkdir()
    (tmp_path / "hotrows-data").symlink_to("big-disk")
    options, stop = (
        ("--device", device, "--data", str(tmp_path / "hotrows-data")),
        threading.Event(),
    )
    step = [Update(name, [0], -np.ones((1, 2))) for name in "ab"]

    def train():
        while not stop.wait(0.001):
            db.write(step)

    with LocalServer(*options) as server, hotrows.connect(server.address, timeout=60) as db:
        for name in "ab":
            db.create_table(name, dim=2, optimizer=hotrows.SGD(1))
        make(db)
        with db.publish("r") as draft:
            draft.load("T", [[0]])
        before, trainer = db.write(step), threads.submit(train)
        try:
            follow("Back up", tmp_path, server)
        finally:
            stop.set()
        trainer.result()
        db.drop_table("a")
    follow("Upgrade", tmp_path)
    (copy,) = tmp_path.glob("hotrows-data.*")
    assert not copy.is_symlink() and (copy / "manifest.json").exists()
    follow("Restore", tmp_path)
    assert (tmp_path / "hotrows-data").resolve() == tmp_path / "big-disk"
    for upgraded in (False, True):
        with LocalServer(*options) as server, hotrows.connect(server.address, timeout=60) as db:
            a, b = db.read([hotrows.Lookup(name, 0) for name in "ab"])
            steps = a.version - upgraded - before + 1
            assert steps > 1 and a.rows.tolist() == b.rows.tolist() == [steps] * 2
            db.rollback("r")
            assert rows_of(db.table("T")) == T
        follow("Upgrade", tmp_path)
