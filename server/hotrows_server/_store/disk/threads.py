"""This module provides threads for work on files."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class ThreadPool(ThreadPoolExecutor):
    """A `ThreadPool` is an executor that runs work on the caller's thread if it cannot start one.

    Python starts no threads once it is exiting, which is when the tables of an unclosed in-process
    client are saved.
    """

    def submit(self, work: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        # A submit that fails may still have queued the work, which must not run twice.
        claim = threading.Lock()

        def run_unless_claimed() -> Any:
            return work(*args, **kwargs) if claim.acquire(blocking=False) else None

        try:
            return super().submit(run_unless_claimed)
        except RuntimeError:
            if not claim.acquire(blocking=False):
                raise
        done: Future[_T] = Future()
        done.set_result(work(*args, **kwargs))
        return done


def run_in_background(work: Callable[..., object], *args: Any) -> None:
    """Run `work` without waiting for it. This suits freeing gigabytes of memory or disk."""
    thread = ThreadPool(1, "hotrows-free")
    thread.submit(work, *args)
    thread.shutdown(wait=False)
