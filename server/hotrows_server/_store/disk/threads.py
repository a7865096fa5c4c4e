"""This module provides threads for work on files."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")

_THREADS = 8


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
        return _finished(work(*args, **kwargs))


def _finished(result: _T) -> Future[_T]:
    done: Future[_T] = Future()
    done.set_result(result)
    return done


def map_in_parallel(work: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
    """Run `work` on each item, and return the results in order. An error ends the work early."""
    if len(items) <= 1:
        return [work(item) for item in items]
    threads = ThreadPool(_THREADS, "hotrows-files")
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(cancel_futures=True)


@contextlib.contextmanager
def overlapping(work: Callable[[], _T], *, small: bool) -> Iterator[Future[_T]]:
    """Run `work` on another thread during the body. Work that is `small` runs first instead."""
    if small:
        yield _finished(work())
        return
    with ThreadPool(1, "hotrows-keys") as thread:
        yield thread.submit(work)


def run_in_background(work: Callable[..., object], *args: Any) -> None:
    """Run `work` without waiting for it. This suits freeing gigabytes of memory or disk."""
    thread = ThreadPool(1, "hotrows-free")
    thread.submit(work, *args)
    thread.shutdown(wait=False)
