"""This module has the concurrency helpers that differ between blocking and asyncio clients."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from hotrows._common.errors import Error

_T = TypeVar("_T")
_Call = Coroutine[Any, Any, _T]
_Inbox = queue.SimpleQueue[Callable[[], None]]

_CLOSING_SECONDS = 5.0  # How long `close` waits for shielded tasks.
_IDLE_SECONDS = 30.0  # An idle helper thread exits after this long.
# These are the idle helper threads of each process, because a forked child inherits no threads. A
# ThreadPoolExecutor would not do: it rejects work once the main thread has ended, and another
# thread or an exit handler may still write then.
_idle: dict[int, list[_Inbox]] = {}


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            idle.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # A caller has just taken this thread.
                return idle.remove(inbox)


def on_a_thread(work: Callable[[], None]) -> None:
    """Start `work` on a helper thread, which is kept for later work."""
    idle = _idle.setdefault(os.getpid(), [])
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(None, _serve, "hotrows-helper", (inbox, idle), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python cannot start a thread.
            return work()
    inbox.put(work)


def _on_threads(calls: list[_Call[Any]], inline: bool) -> list[Any]:
    outcomes: list[Any] = [None] * len(calls)
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(index: int) -> None:
        try:
            calls[index].send(None)
        except StopIteration as finished:
            outcomes[index] = finished.value
        except Exception as error:
            outcomes[index] = error
        finally:
            ended.put(None)

    for index in range(inline, len(calls)):
        on_a_thread(lambda index=index: run(index))  # type: ignore[misc]
    if calls and inline:
        run(0)
    for _ in calls:
        ended.get()
    return outcomes


class ThreadLock:
    """A `ThreadLock` is a thread lock that has the interface of `asyncio.Lock`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Waiter:
    """A `Waiter` sleeps, locks and runs calls concurrently, with either threads or asyncio."""

    def __init__(self, blocking: bool) -> None:
        self._blocking = blocking

    def lock(self) -> asyncio.Lock | ThreadLock:
        return ThreadLock() if self._blocking else asyncio.Lock()

    async def sleep(self, seconds: float) -> None:
        if self._blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def offload(self, work: Callable[..., _T], *args: Any) -> _T:
        """Run blocking work, such as file I/O, without stalling the event loop."""
        if self._blocking:
            return work(*args)
        task = asyncio.ensure_future(asyncio.to_thread(work, *args))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the caller is about to clean up after it.
            await asyncio.gather(task, return_exceptions=True)
            raise

    async def gather(self, calls: Iterable[_Call[_T]], *, inline: bool = True) -> list[_T | Error]:
        """Run the calls concurrently, and return the result or the Error of each.

        A blocking client runs the first call on the caller's thread, where Ctrl-C can interrupt it,
        unless `inline` is false.
        """
        outcomes: list[Any]
        if self._blocking:
            outcomes = _on_threads(list(calls), inline)
        else:
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, Error):
                raise outcome
        return outcomes


class ShieldedTasks:
    """`ShieldedTasks` keeps a change running when the task that awaits it is cancelled.

    Otherwise a cancellation could leave the change on only some shards.
    """

    def __init__(self, blocking: bool) -> None:
        self._blocking = blocking
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, change: Coroutine[Any, Any, _T]) -> _T:
        if self._blocking:
            return await change
        self._running.add(task := asyncio.create_task(change))
        task.add_done_callback(self._ended)
        return await asyncio.shield(task)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs the exception as never retrieved.

    async def finish(self) -> None:
        """Wait a few seconds for the changes that are still running on this event loop."""
        if self._running:
            loop = asyncio.get_running_loop()
            if own := [task for task in self._running.copy() if task.get_loop() is loop]:
                await asyncio.wait(own, timeout=_CLOSING_SECONDS)
