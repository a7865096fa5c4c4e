"""This module tunes the server's own process. The SDK never changes its caller's process."""

import contextlib
import ctypes
import gc
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OPEN_FILES = 65_536


def tune_process() -> None:
    """Tune malloc, the garbage collector and the file limit."""
    # Make glibc reuse the memory of large replies, instead of mapping and faulting it in for each.
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    # Collect less often. Each open call has dozens of objects, and a collection takes 0.1 s when
    # thousands of calls are open.
    gc.set_threshold(20_000, 20, 20)
    allow_many_files()


def allow_many_files() -> None:
    """Raise the limit on open files. At the usual 1,024, one client could shut out all others."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
