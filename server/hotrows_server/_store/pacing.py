"""This module keeps a loop over thousands of tables from holding the GIL for long."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_ITEMS_PER_PAUSE = 32


def paced(items: Iterable[_T]) -> Iterator[_T]:
    """Yield the items, and give up the GIL after every few.

    Python itself would make another thread, such as the event loop's, wait 5 ms for each turn.
    """
    for number, item in enumerate(items, 1):
        yield item
        if number % _ITEMS_PER_PAUSE == 0:
            time.sleep(0)
