"""This module runs a handler's slow work on another thread, and stops it if the caller leaves."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from hotrows import Error
from hotrows_server._store.cancellation import Cancellation

_T = TypeVar("_T")


def _without_traceback(work: Callable[..., _T], *args: Any) -> _T:
    """Call `work`. A traceback would leave its tables and copies for the event loop to free."""
    try:
        return work(*args)
    except Error as error:
        error.__context__ = error.__cause__ = None
        raise error.with_traceback(None) from None


async def run_in_thread(
    threads: Executor | None, cancellation: Cancellation, work: Callable[..., _T], *args: Any
) -> _T:
    """Wait for `work`, and cancel it if the handler is cancelled.

    gRPC cancels a handler when its caller leaves, at its deadline and at the end of a drain.
    """
    loop = asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(threads, _without_traceback, work, *args)
    except asyncio.CancelledError:
        cancellation.cancel()
        raise
