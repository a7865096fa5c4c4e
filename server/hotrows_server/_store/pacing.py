"""This module keeps a loop over thousands of tables from holding the GIL for long."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_SECONDS_PER_TURN = 0.0002


def paced(items: Iterable[_T]) -> Iterator[_T]:
    """Yield the items, and give up the GIL whenever they have taken a while.

    Python itself would make another thread, such as the event loop's, wait 5 ms for each turn.
    """
    due = time.perf_counter() + _SECONDS_PER_TURN
    for item in items:
        yield item
        if time.perf_counter() > due:
            time.sleep(0)
            due = time.perf_counter() + _SECONDS_PER_TURN
