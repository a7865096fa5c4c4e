"""The ways to wait that differ between the blocking client and the asyncio one."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from hotrows._common.errors import Error
from hotrows._transport.grpc import forks

_T = TypeVar("_T")
_Call = Coroutine[Any, Any, _T]
_Inbox = queue.SimpleQueue[Callable[[], None]]

_CLOSING_SECONDS = 5.0  # How long `close` waits for shielded tasks.
_IDLE_SECONDS = 30.0  # An idle helper thread exits after this long.
# By process, since a fork has none of the threads. A ThreadPoolExecutor takes no work once the main
# thread has ended, and another thread or an exit handler may still write then.
_idle: dict[int, list[_Inbox]] = {}


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            idle.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Unless it has just been taken.
                return idle.remove(inbox)


def _on_a_thread(work: Callable[[], None]) -> None:
    idle = _idle.setdefault(forks.pid, [])
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(None, _serve, "hotrows-shard", (inbox, idle), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # There are no threads to be had.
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
        _on_a_thread(lambda index=index: run(index))  # type: ignore[misc]
    if calls and inline:
        run(0)
    for _ in calls:
        ended.get()
    return outcomes


class ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Waiter:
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
        """Run all to their ends, and return what each returned, or the Error that it raised.

        Unless `inline`, none runs on a blocking caller's own thread, where Ctrl-C would end it.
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
            task.exception()  # Or asyncio would log one that nobody waits for any more.

    async def finish(self) -> None:
        if self._running:
            loop = asyncio.get_running_loop()
            if own := [task for task in self._running.copy() if task.get_loop() is loop]:
                await asyncio.wait(own, timeout=_CLOSING_SECONDS)
