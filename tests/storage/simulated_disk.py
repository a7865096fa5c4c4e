"""This module controls disk.c: it sets the fault rule, and computes what a power cut leaves."""

import contextlib
import enum
import fcntl
import os
import random
import shutil
import struct
import tempfile
from errno import EIO
from pathlib import Path
from typing import NamedTuple

SECTOR = 512
_RULE, _RECORD = struct.Struct("6i64s64s"), struct.Struct("2i3q")
_DONE, _FAILED, _KILLED = range(3)


class Call(enum.IntFlag):
    """A `Call` is a kind of system call that a rule can match."""

    OPEN = 1
    CREATE = 2
    WRITE = 4
    TRUNCATE = 8
    SYNC = 16
    RENAME = 32
    UNLINK = 64
    CHANGE = CREATE | WRITE | TRUNCATE | SYNC | RENAME | UNLINK


class Action(enum.IntEnum):
    """An `Action` is what disk.c does to a call that matches the rule."""

    PASS = 0
    FAIL = 1
    HOLD = 2
    KILL_BEFORE = 3
    KILL_MIDWAY = 4  # This kills partway through a write, or after any other call.
    KILL_AFTER = 5


class Record(NamedTuple):
    """A `Record` is one call in disk.c's journal."""

    call: Call
    outcome: int
    name: str
    at: int
    data: bytes


def files_in(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def _resize(contents, size):
    contents[size:] = b""
    contents += bytes(size - len(contents))


def _apply(contents, record):
    if record.call is Call.TRUNCATE:
        _resize(contents, record.at)
    else:
        _resize(contents, max(len(contents), record.at))
        contents[record.at : record.at + len(record.data)] = record.data


class _File:
    """A `_File` models which of a file's contents are durable."""

    def __init__(self, contents=b""):
        self.cached, self._durable = bytearray(contents), bytearray(contents)
        self._pending = []

    def change(self, record):
        _apply(self.cached, record)
        self._pending.append(record)

    def sync(self, outcome):
        if outcome == _FAILED:  # Linux marks the pages clean, so no later sync writes them.
            self._pending = [each for each in self._pending if each.call is Call.TRUNCATE]
            return
        for record in self._pending:
            _apply(self._durable, record)
        _resize(self._durable, len(self.cached))
        self._pending = []

    def after_cut(self, rng):
        if not self._pending or rng is None or rng.random() < 0.3:
            return self._durable
        contents = self._durable.copy()
        for record in self._pending:
            _apply(contents, record)
        if rng.random() < 0.5:
            _resize(contents, rng.randint(min(len(self._durable), len(contents)), len(contents)))
        lost = rng.choice([0, 0.1, 0.5])
        for at in range(0, len(contents), SECTOR):
            if rng.random() < lost:
                end = min(at + SECTOR, len(contents))
                contents[at:end] = self._durable[at:end].ljust(end - at, b"\0")
        return contents


def _relink(names, links):
    for name, file in links.items():
        if file is None:
            names.pop(name, None)
        else:
            names[name] = file


class _Directory:
    """A `_Directory` models which file names are durable.

    Unsynced changes to names may reach the disk in any order, but each is atomic.
    """

    def __init__(self, files):
        self.cached = {name: _File(contents) for name, contents in files.items()}
        self._durable, self._pending = dict(self.cached), []
        self._unlinked = {}

    def _link(self, links):
        _relink(self.cached, links)
        self._pending.append(links)

    def follow(self, record):
        call, name = record.call, record.name
        if call is Call.CREATE:
            self._link({} if name in self.cached else {name: _File()})
        elif call is Call.RENAME:
            self._link({name: None, record.data.decode(): self.cached[name]})
        elif call is Call.UNLINK:
            self._unlinked[f"{name} (deleted)"] = self.cached.get(name)
            self._link({name: None})
        elif name in self._unlinked:  # Such a file is freed in steps, and a cut may bring it back.
            self._unlinked[name].change(record)
        elif call is not Call.SYNC:
            self.cached[name].change(record)
        elif name != ".":
            self.cached[name].sync(record.outcome)
        elif record.outcome == _DONE:
            self._durable, self._pending = dict(self.cached), []

    def after_cut(self, rng):
        """Changes to names that were not synced may reach the disk in any order, each whole."""
        names, kept = dict(self._durable), rng.choice([0, 0.5, 0.5, 1]) if rng else 0
        for links in self._pending:
            if rng and rng.random() < kept:
                _relink(names, links)
        return {name: file.after_cut(rng) for name, file in names.items()}


class Disk:
    """A `Disk` is a data directory on the simulated disk, for one server at a time."""

    def __init__(self, folder):
        folder = folder.resolve()
        self.path, self.rule_path = folder / "data", folder / "rule"
        self.journal_path = folder / "journal"
        self.path.mkdir()
        self.rule_path.touch()
        self.heal()
        self.settle()

    def settle(self):
        """Treat the directory's current contents as durable."""
        self._directory, self._followed = _Directory(files_in(self.path)), 0
        self.journal_path.write_bytes(b"")

    @contextlib.contextmanager
    def between_calls(self):
        with open(self.rule_path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    def rule(
        self, action, calls=Call.CHANGE, files="*", *, during="*", skip=0, times=1 << 30, error=EIO
    ):
        """Act on the matching calls after the first `skip`. The directory is the file "."."""
        rule = _RULE.pack(0, action, calls, skip, times, error, files.encode(), during.encode())
        with self.between_calls() as fd:
            os.pwrite(fd, rule, 0)

    def heal(self):
        self.rule(Action.PASS)

    def hits(self):
        """Return how many calls have matched the rule."""
        with self.between_calls() as fd:
            return _RULE.unpack(os.pread(fd, _RULE.size, 0))[0]

    def records(self, start=0):
        journal = self.journal_path.read_bytes()
        while start < len(journal):
            call, outcome, at, name_bytes, data_bytes = _RECORD.unpack_from(journal, start)
            middle = start + _RECORD.size + name_bytes
            name, start = journal[middle - name_bytes : middle].decode(), middle + data_bytes
            yield Record(Call(call), outcome, name, at, journal[middle:start])

    def truncate(self, name, size):
        """Cut a file as another program would, and durably. Call it `between_calls`."""
        os.truncate(self.path / name, size)
        with self.journal_path.open("ab") as journal:
            for call, at in ((Call.TRUNCATE, size), (Call.SYNC, 0)):
                journal.write(_RECORD.pack(call, _DONE, at, len(name), 0) + name.encode())

    def last_kill(self):
        """Return the server's activity, the call and the file."""
        *_, record = self.records()
        assert record.outcome == _KILLED, "the server was not killed by the rule"
        return record.data.decode(), record.call, record.name

    def after_cut(self, seed=None):
        """Return a copy without what is not synced: all of that, or with a seed, any part."""
        with self.between_calls():
            for record in self.records(self._followed):
                if record.outcome != _KILLED:
                    self._directory.follow(record)
            self._followed = self.journal_path.stat().st_size
            seen = {name: file.cached for name, file in self._directory.cached.items()}
            assert seen == files_in(self.path), "the server used a call that disk.c does not know"
        rng = None if seed is None else random.Random(seed)
        copy = Path(tempfile.mkdtemp(dir=self.path.parent))
        for name, contents in self._directory.after_cut(rng).items():
            (copy / name).write_bytes(contents)
        return copy

    def cut_power(self, seed=None):
        """Replace the directory with what a power cut leaves. The server must be dead."""
        left = self.after_cut(seed)
        shutil.rmtree(self.path)
        left.rename(self.path)
        self.settle()
