"""This module runs client processes that start their timed work at the same moment."""

import contextlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_barrier: Any = None


def _set_barrier(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def wait_for_all(_: object = None) -> None:
    """Wait until every process of this process's pool has called this function."""
    _barrier.wait()


@contextlib.contextmanager
def synchronized_pool(count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool whose processes have all started, and can use `wait_for_all`."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(count, timeout=120)
    with ProcessPoolExecutor(count, context, _set_barrier, (barrier,)) as pool:
        list(pool.map(wait_for_all, range(count)))
        yield pool
