"""This module notices when another program removes or changes a file of the data directory."""

import logging
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from hotrows_server import _native
from hotrows_server._store.pacing import paced

_log = logging.getLogger("hotrows")

_FILES_PER_TURN = 256


class _State(NamedTuple):
    """A `_State` holds the attributes of a file that show whether it has changed."""

    inode: int
    size: int
    modified: int  # This is mtime. A backup's hard links would change ctime.


def _fault(state: _State | None, size: int | None) -> str | None:
    if state is None:
        return "is missing"
    if size not in (None, state.size):
        return f"is damaged: it has {state.size:,} bytes, not {size:,}"
    return None


class FileWatch:
    """A `FileWatch` compares files with their state when the server wrote or first saw them.

    It is safe to call from any thread. A caller that changes a watched file must hold `lock` until
    it has called `changed` or `replaced`.
    """

    def __init__(self, path: Path, fd: int) -> None:
        self._path, self._fd = path, fd
        self.lock = threading.RLock()
        # The size of each watched file. It is None for the active log, which keeps changing.
        self.sizes: dict[str, int | None] = {}
        self.lost: frozenset[str] = frozenset()
        self._expected: dict[str, _State | None] = {}
        self._awaiting_turn: list[str] = []

    def _states(self, names: Iterable[str]) -> dict[str, _State | None]:
        listed = list(names)
        pairs = zip(listed, _native.file_states(self._fd, listed), strict=True)
        return {name: each and _State(*each) for name, each in paced(pairs)}

    def _describe(self, name: str, fault: str) -> str:
        return f"{str(self._path / name)!a} {fault}"

    def fault(self, name: str, size: int | None) -> str | None:
        """Return an error message if the file is missing or has another size, or else None."""
        fault = _fault(self._states([name])[name], size)
        return fault and self._describe(name, fault)

    def current_sizes(self, names: Iterable[str]) -> list[int]:
        """Return the sizes of those of the files that exist."""
        return [state.size for state in self._states(names).values() if state]

    def is_unchanged(self, name: str) -> bool:
        with self.lock:
            return self._states([name])[name] == self._expected.get(name, False)

    def remember(self, name: str) -> None:
        """Record the file's current state as the expected one."""
        with self.lock:
            try:
                self._expected |= self._states([name])
            except OSError:  # The next check records it instead, or reports the error.
                self._expected.pop(name, None)

    def changed(self, name: str, size: int) -> None:
        """Note that the server has written to a watched file."""
        with self.lock:
            self.remember(name)
            self.sizes[name] = size

    def replaced(self, name: str, size: int) -> None:
        """Note that the server has put a new file in the place of a watched one."""
        with self.lock:
            self.changed(name, size)
            self.lost -= {name}

    def forget(self, name: str) -> None:
        with self.lock:
            self._expected.pop(name, None)

    def add(self, sizes: Mapping[str, int | None]) -> None:
        """Watch these files from now on, as well as the others."""
        with self.lock:
            for name, size in sizes.items():
                # A log gets its size once the server has made its last change to it.
                resized = size != self.sizes.get(name, size)
                if size is not None and (resized or name not in self._expected):
                    self.remember(name)
            self.sizes |= sizes

    def watch(self, sizes: Mapping[str, int | None]) -> None:
        """Watch these files from now on, and no others."""
        with self.lock:
            self.add(sizes)
            self.sizes, self.lost = dict(sizes), self.lost.intersection(sizes)

    def next_turn(self) -> list[str]:
        """Return the next few of the watched files, so that a periodic check takes little time."""
        with self.lock:
            names = self._awaiting_turn or list(self.sizes)
            self._awaiting_turn = names[_FILES_PER_TURN:]
            return names[:_FILES_PER_TURN]

    def check(self, names: Iterable[str] | None, damaged_log: str | None) -> int:
        """Check these files, or else all, and return how many were added to `lost`.

        The engine checks the active log's contents, and the caller passes its finding as
        `damaged_log`.
        """
        with self.lock:
            before, watched = len(self.lost), self.sizes.keys()
            chosen = watched if names is None else watched & {*names, damaged_log}
            for name, state in paced(self._states(chosen - self.lost).items()):
                size = self.sizes[name]
                changed = size is not None and state != self._expected.setdefault(name, state)
                fault = _fault(state, size)
                if fault is None and (changed or name == damaged_log):
                    fault = "is damaged: something other than this server has changed it"
                if fault is not None:
                    self.lost |= {name}
                    _log.error("%s", self._describe(name, fault))
            return len(self.lost) - before
