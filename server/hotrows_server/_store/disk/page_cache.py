"""What recovery does about Linux's page cache: it fills it early, and does not trust it."""

import contextlib
import errno
import mmap
import os
import threading
from collections.abc import Iterable, Iterator

from hotrows_server import _native
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.manifest import File
from hotrows_server._store.disk.threads import Threads

_PIECE_BYTES = 1 << 20
_SMALLEST_AHEAD = 8 << 20


def reading_tables_ahead(directory: Directory) -> contextlib.AbstractContextManager[None]:
    """The disk would otherwise be idle while the GPU opens."""
    tables = directory.found.tables.values() if directory.found else ()
    return reading_ahead(directory, [t.contents for t in tables if isinstance(t.contents, File)])


@contextlib.contextmanager
def reading_ahead(directory: Directory, files: Iterable[File]) -> Iterator[None]:
    """Bring files into the cache meanwhile."""
    stop = threading.Event()

    def read() -> None:
        # With more, the pages could be pushed out before their turn, and be read twice.
        room = _native.host_free_bytes() // 2
        with open(os.devnull, "wb", buffering=0) as nowhere:  # Nothing is copied, so it is cheap.
            for file in files:
                small = file.size is not None and file.size < _SMALLEST_AHEAD
                if not small and room > 0 and not stop.is_set():
                    with directory.opened(file.name, os.O_RDONLY) as fd:
                        room -= _send(fd, nowhere.fileno(), room, stop)

    with Threads(1, "hotrows-ahead") as thread:
        thread.submit(read)  # Recovery will meet any error again, and report it.
        try:
            yield
        finally:
            stop.set()


def _send(fd: int, to: int, most: int, stop: threading.Event) -> int:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    at = 0
    while at < most and not stop.is_set():
        if not (count := os.sendfile(to, fd, at, min(most - at, 64 * _PIECE_BYTES))):
            break
        at += count
    return at


class Suspects:
    """The pages of a file that were in the cache before anything read it.

    After a failed sync, Linux keeps pages that read well, and that no later sync writes. Only these
    can be such pages: the others come from the disk. After a reboot there are none.
    """

    def __init__(self, fd: int) -> None:
        self._cached = _native.cached_pages(fd, os.fstat(fd).st_size)

    def write_again(self, fd: int, span: range) -> None:
        """Make the next sync write those of them that hold this span."""
        try:
            for at in span[::_PIECE_BYTES]:
                end = min(at + _PIECE_BYTES, span.stop)
                if self._cached[at // mmap.PAGESIZE : -(-end // mmap.PAGESIZE)].any():
                    while at < end and (piece := os.pread(fd, end - at, at)):
                        at += os.pwrite(fd, piece, at)
        except OSError as error:
            # Where overwriting takes room, a server must still start, for tables to be dropped.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
