"""This module starts and kills servers quickly, and compares the tables that they hold."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from simulated_disk import files_in

import hotrows
import hotrows_server
from hotrows import Adagrad, Adam, Delete, Normal, Put, RowwiseAdagrad, Uniform, Update
from support import contents, until

HERE = Path(__file__).parent

KINDS = {
    "dense": {"dim": 24, "num_rows": 40, "init": Normal(0.1), "optimizer": Adam(lr=0.1)},
    "keyed": {"dim": 9, "init": Uniform(-1, 1), "optimizer": Adagrad(lr=0.1, lr_decay=0.01)},
    "string": {"dim": 5, "key_type": "string", "optimizer": Adam(lr=0.05)},
    "half": {"dim": 16, "key_type": "uint64", "dtype": "float16", "optimizer": RowwiseAdagrad()},
    "int8": {"dim": 12, "dtype": "int8"},
    "host": {"dim": 7, "placement": "host", "cache_bytes": 4096, "optimizer": Adagrad(lr=0.2)},
}


class Forker:
    """A `Forker` runs server_forker.py."""

    def __init__(self, shim):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, HERE / "server_forker.py"],
            env=os.environ | {"LD_PRELOAD": str(shim)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def order(self, **order):
        with self._lock:
            print(json.dumps(order), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate(timeout=30)


class Server:
    """A `Server` is a real `hotrows serve` on a simulated disk.

    `changes` names functions of server_forker.py to call before it starts.
    """

    def __init__(self, forker, disk, *options, changes=(), simulated=True, token=None):
        self._forker, self._disk = forker, disk
        self._code, self._clients = None, []
        # Otherwise a killed server's client could reach another test's server on the freed port.
        self.token = token or secrets.token_hex(16)
        fd, self._log = tempfile.mkstemp(".txt", "server-", disk.path.parent)
        os.close(fd)
        addresses = {"HOTROWS_LISTEN": "127.0.0.1:0", "HOTROWS_METRICS": "off"}
        self.pid = forker.order(
            arguments=["serve", "--data", str(disk.path), *options],
            variables=addresses | {"HOTROWS_TOKEN": self.token},
            disk=simulated and list(map(str, (disk.path, disk.rule_path, disk.journal_path))),
            changes=changes,
            log=self._log,
        )

    def log(self):
        return Path(self._log).read_text(errors="replace")

    def poll(self):
        if self._code is None:
            self._code = self._forker.order(poll=self.pid)
        return self._code

    def reaches(self, pattern):
        """Wait for a line in the log. Return None if the server ends without one."""
        until(lambda: re.search(pattern, self.log()) or self.poll() is not None, 120)
        return re.search(pattern, self.log())

    @property
    def address(self):
        match = self.reaches(r"listening on (\S+);")
        assert match, self.log()
        return match[1]

    def connect(self):
        assert self.reaches(r"INFO.* ready\n"), self.log()
        self._clients.append(hotrows.connect(self.address, token=self.token, timeout=60))
        return self._clients[-1]

    def send(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self):
        """Return the exit code. Closing the clients ends their retries."""
        until(lambda: self.poll() is not None, 120)
        while self._clients:
            self._clients.pop().close()
        assert "Traceback" not in self.log(), self.log()
        return self._code

    def kill(self):
        with self._disk.between_calls():
            self.send(signal.SIGKILL)
            return self.wait()

    def stop(self):
        self.send(signal.SIGTERM)
        return self.wait()


def version_of(db):
    return db._status().version


def dump(db):
    """Return every table's settings, keys, rows, optimizer state and steps, and the releases."""
    found = {"releases": [(r.name, r.tables, r.rolled_back) for r in db.releases()]}
    with tempfile.TemporaryDirectory() as folder:
        for name in db.tables():
            db.table(name).export(path := Path(folder, "table.safetensors"), state=True)
            found[f"table {name}"] = path.read_bytes()
    return found


def dump_of(data, device):
    with hotrows_server.open(data, device=device) as db:
        return dump(db)


def keys_in(data, device):
    with hotrows_server.open(data, device=device) as db:
        return sorted(contents(db.table("t")))


def differences(a, b):
    """Compare two dumps. Asserting that the result is empty keeps their bytes out of the report."""
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))


def keys_for(name, numbers):
    if name == "string":
        return [f"clé {'x' * (number % 9)}{number}" for number in numbers]
    spread = np.asarray(numbers, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return numbers if name == "dense" else spread.view(KINDS[name].get("key_type", "int64"))


def random_op(rng, name):
    kinds = {"dense": [Put, Update, Update], "int8": [Put, Put, Delete]}
    kind = rng.choice(kinds.get(name, [Put, Update, Update, Delete]))
    ids = keys_for(name, rng.integers(0, 40, rng.integers(1, 16)))
    if kind is Delete:
        return Delete(name, ids)
    return kind(name, ids, rng.standard_normal((len(ids), KINDS[name]["dim"]), np.float32))


def create_all(db):
    for name, settings in KINDS.items():
        db.create_table(name, **settings)


def train(db, seed, writes=8):
    rng = np.random.default_rng(seed)
    for _ in range(writes):
        db.write([random_op(rng, name) for name in KINDS])


def copy_of(data):
    """Copy a directory. For an idle server's directory, the copy is what a kill would leave."""
    return Path(shutil.copytree(data, tempfile.mkdtemp(dir=data.parent), dirs_exist_ok=True))


def last_log(data):
    """Return the name of the log that is being written, if there is one."""
    logs = []
    for line in (data / "manifest.json").read_bytes().split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):  # A crash may have torn the last line.
            logs = json.loads(line).get("logs", logs)
    return logs[-1]["name"] if logs and logs[-1]["size"] is None else None


def only(data, pattern):
    (path,) = data.glob(pattern)
    return path


@contextlib.contextmanager
def restored(path):
    """Let a file be changed or removed for a while."""
    saved = path.read_bytes()
    yield saved
    path.write_bytes(saved)


def open_error(data, device):
    """Return why the directory does not open, after checking that the attempt changed nothing."""
    before = files_in(data)
    with pytest.raises(hotrows.StorageError) as caught:
        hotrows_server.open(data, device=device)
    assert not differences(files_in(data), before)
    return str(caught.value)


def follow_advice(message):
    """Run the command that the error suggests for discarding the damage."""
    subprocess.run(re.search("`(.+)`", message)[1], shell=True, check=True)


def zero(path, start, stop):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(stop - start), start)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
