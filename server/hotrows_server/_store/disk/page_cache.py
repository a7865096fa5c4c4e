"""This module manages Linux's page cache during recovery.

It reads files into the cache ahead of their use, and rewrites cached log pages that may never have
reached the disk.
"""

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
    """Read the tables' files into the cache, since the disk is idle while the GPU opens."""
    tables = directory.initial_manifest.tables.values() if directory.initial_manifest else ()
    files = [t.contents for t in tables if isinstance(t.contents, DataFile)]
    return reading_ahead(directory, files)


@contextlib.contextmanager
def reading_ahead(directory: Directory, files: Iterable[DataFile]) -> Iterator[None]:
    """Read files into the page cache on another thread while the body runs."""
    stop = threading.Event()

    def read() -> None:
        # If more were read, pages could be evicted before their use, and be read twice.
        budget = _native.host_free_bytes() // 2
        with open(os.devnull, "wb", buffering=0) as nowhere:  # Nothing is copied, so it is cheap.
            for file in files:
                small = file.size is not None and file.size < _MIN_READ_AHEAD_BYTES
                if not small and budget > 0 and not stop.is_set():
                    with directory.opened(file.name, os.O_RDONLY) as fd:
                        budget -= _read_into_cache(fd, nowhere.fileno(), budget, stop)

    with ThreadPool(1, "hotrows-ahead") as thread:
        thread.submit(read)  # Recovery will meet any error again, and report it.
        try:
            yield
        finally:
            stop.set()


def _read_into_cache(fd: int, sink: int, limit: int, stop: threading.Event) -> int:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    at = 0
    while at < limit and not stop.is_set():
        if not (count := os.sendfile(sink, fd, at, min(limit - at, 64 * _CHUNK_BYTES))):
            break
        at += count
    return at


class CachedPages:
    """A `CachedPages` records which pages of a file were in the cache before recovery read it.

    After a failed sync, Linux keeps the unwritten pages in the cache but marks them clean, so reads
    see them and no later sync writes them. Only pages that were cached already can be in that
    state, since the others come from the disk. After a reboot there are none.
    """

    def __init__(self, fd: int) -> None:
        self._cached = _native.cached_pages(fd, os.fstat(fd).st_size)

    def write_again(self, fd: int, span: range) -> None:
        """Rewrite the cached pages in this range of offsets, so that the next sync writes them."""
        try:
            for at in span[::_CHUNK_BYTES]:
                end = min(at + _CHUNK_BYTES, span.stop)
                if self._cached[at // mmap.PAGESIZE : -(-end // mmap.PAGESIZE)].any():
                    while at < end and (chunk := os.pread(fd, end - at, at)):
                        at += os.pwrite(fd, chunk, at)
        except OSError as error:
            # On some file systems overwriting takes space. A server must still start on a full
            # disk, so that tables can be dropped.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
