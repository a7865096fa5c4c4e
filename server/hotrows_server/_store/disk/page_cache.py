"""What recovery does about Linux's page cache: it fills it early, and does not trust it."""

import contextlib
import errno
import mmap
import os
import threading
from collections.abc import Iterable, Iterator

from hotrows_server import _native
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.manifest import DataFile
from hotrows_server._store.disk.threads import ThreadPool

_CHUNK_BYTES = 1 << 20
_MIN_READ_AHEAD_BYTES = 8 << 20


def reading_tables_ahead(directory: Directory) -> contextlib.AbstractContextManager[None]:
    """The disk would otherwise be idle while the GPU opens."""
    tables = directory.initial_manifest.tables.values() if directory.initial_manifest else ()
    files = [t.contents for t in tables if isinstance(t.contents, DataFile)]
    return reading_ahead(directory, files)


@contextlib.contextmanager
def reading_ahead(directory: Directory, files: Iterable[DataFile]) -> Iterator[None]:
    """Bring files into the cache meanwhile."""
    stop = threading.Event()

    def read() -> None:
        # With more, the pages could be pushed out before their turn, and be read twice.
        budget = _native.host_free_bytes() // 2
        with open(os.devnull, "wb", buffering=0) as nowhere:  # Nothing is copied, so it is cheap.
            for file in files:
                small = file.size is not None and file.size < _MIN_READ_AHEAD_BYTES
                if not small and budget > 0 and not stop.is_set():
                    with directory.opened(file.name, os.O_RDONLY) as fd:
                        budget -= _send(fd, nowhere.fileno(), budget, stop)

    with ThreadPool(1, "hotrows-ahead") as thread:
        thread.submit(read)  # Recovery will meet any error again, and report it.
        try:
            yield
        finally:
            stop.set()


def _send(fd: int, to: int, limit: int, stop: threading.Event) -> int:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    at = 0
    while at < limit and not stop.is_set():
        if not (count := os.sendfile(to, fd, at, min(limit - at, 64 * _CHUNK_BYTES))):
            break
        at += count
    return at


class CachedPages:
    """The pages of a file that were in the cache before anything read it.

    After a failed sync, Linux keeps pages that read well, and that no later sync writes. Only these
    can be such pages: the others come from the disk. After a reboot there are none.
    """

    def __init__(self, fd: int) -> None:
        self._cached = _native.cached_pages(fd, os.fstat(fd).st_size)

    def write_again(self, fd: int, span: range) -> None:
        """Make the next sync write those of them that hold this span."""
        try:
            for at in span[::_CHUNK_BYTES]:
                end = min(at + _CHUNK_BYTES, span.stop)
                if self._cached[at // mmap.PAGESIZE : -(-end // mmap.PAGESIZE)].any():
                    while at < end and (chunk := os.pread(fd, end - at, at)):
                        at += os.pwrite(fd, chunk, at)
        except OSError as error:
            # Where overwriting takes room, a server must still start, for tables to be dropped.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
