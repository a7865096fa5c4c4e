"""This module has the two rules that every blocking request follows: its retry and its deadline."""

import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from hotrows import Timeout
from hotrows_server._native import Stale

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


def retry_if_stale(attempt: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """Call `attempt` until it ends in any way other than by raising `Stale`.

    A request is validated against the tables and models that are live at that moment. If a switch
    replaces one of them before the request runs, the request changes nothing and raises `Stale`.
    Each attempt must therefore validate the request again, and must observe its deadline.
    """
    while True:
        try:
            return attempt(*args)
        except Stale:
            continue


def seconds_until(deadline: float) -> float:
    """Return the time left until a deadline on `time.monotonic`, or raise `Timeout` if none is."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Timeout("the call's time ran out before it started; allow a longer timeout")
    return seconds
