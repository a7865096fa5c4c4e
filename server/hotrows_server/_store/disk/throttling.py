"""This module writes and frees large files in small steps.

A sync of the log waits for whatever the disk has been given before it, and every write to a table
waits for that sync.
"""

import contextlib
import fcntl
import os
import signal
import stat
import threading

from hotrows_server import _native

# Two writes keep the disk busy, since one is copied to the page cache while the other is written.
_WRITES_IN_FLIGHT, _WRITE_BYTES = 2, 2 << 20
_FREE_BYTES = 4 << 20
_PAGE = 4096


class ThrottledWriter:
    """A `ThrottledWriter` limits the bytes that all its callers have on their way to the disk."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(_WRITES_IN_FLIGHT)

    def write(self, fd: int, at: int, data: memoryview) -> None:
        """Write bytes at an offset. The file must still be synced afterwards."""
        while data:
            with self._slots:
                count = os.pwrite(fd, data[: _WRITE_BYTES - at % _WRITE_BYTES], at)
                # Otherwise Linux would collect dirty pages, and give them to the disk all at once.
                start, end = -(-at // _PAGE) * _PAGE, (at + count) // _PAGE * _PAGE
                if end > start and (error := _native.write_back(fd, start, end - start)):
                    raise OSError(error, os.strerror(error))
            at, data = at + count, data[count:]


def close_removed_file(fd: int) -> None:
    """Close an O_PATH descriptor of a removed file, and free the file's blocks gradually.

    A file that has another name, as in a backup, or that is open elsewhere, keeps its contents.
    """
    # After any error, the last close frees the whole file at once.
    with contextlib.suppress(OSError):
        found = os.fstat(fd)
        if stat.S_ISREG(found.st_mode) and not found.st_nlink and found.st_size > _FREE_BYTES:
            with open(f"/proc/self/fd/{fd}", "r+b", buffering=0) as file:
                _require_only_user(file.fileno())
                for size in reversed(range(0, found.st_size, _FREE_BYTES)):
                    os.ftruncate(file.fileno(), size)
    os.close(fd)


def _require_only_user(fd: int) -> None:
    """Raise OSError if the file is open elsewhere, in which case Linux grants no write lease."""
    # A broken lease sends a signal. The default one would end the process, and this one is ignored.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
