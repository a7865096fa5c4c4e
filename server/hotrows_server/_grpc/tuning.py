"""Settings for the server's own process. The SDK never applies them to its host."""

import contextlib
import ctypes
import gc
import importlib.metadata
import os
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OPEN_FILES = 65_536


def _use_older_grpc_listener() -> None:
    """gRPC's older listener reads on the thread that waits for calls. From 1.86 it is gone."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("grpcio").startswith(("1.84.", "1.85.")):
            os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_listener")


def tune_process() -> None:
    """Before gRPC is imported."""
    _use_older_grpc_listener()
    # Keep large replies' memory, which glibc would map and fault in afresh for each.
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    # Each open call is dozens of objects, and looking through thousands of calls takes 0.1 s.
    gc.set_threshold(20_000, 20, 20)
    allow_many_files()


def allow_many_files() -> None:
    """The usual soft limit, 1,024, would let one client's connections shut all others out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
