"""A socket that carries one exchange at a time, for a thread or for an event loop.

An exchange is written once, as a generator that yields whenever it must wait. A lane on which one
did not run to its end must be closed, so that its reply reaches no other caller.
"""

import asyncio
import contextlib
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, TypeVar

from hotrows._wire.deadline_timer import DeadlineTimer

_T = TypeVar("_T")
# Yields True to wait for room to send, and False to wait for more to arrive.
Steps = Generator[bool, None, _T]

_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_PIECES = 512  # Of one call.
_LONGEST_POLL = 1e6  # Seconds.


class Expired(OSError):
    """An exchange's time ran out, which says nothing against the other lanes."""


def _use_up(pieces: list[Any], count: int) -> None:
    """Drop `count` bytes from the front, and then any piece that is empty."""
    whole = 0
    for piece in pieces:
        if count < len(piece):
            pieces[whole] = memoryview(piece)[count:]
            break
        count -= len(piece)
        whole += 1
    del pieces[:whole]


def send(lane: socket.socket, pieces: list[Any]) -> Steps[None]:
    """Pieces, here and below, are flat buffers of bytes. The list is used up."""
    while True:
        with contextlib.suppress(BlockingIOError):
            _use_up(pieces, lane.sendmsg(pieces, (), _NO_SIGNAL))
        if not pieces:
            return
        yield True


def fill(lane: socket.socket, pieces: list[Any]) -> Steps[None]:
    _use_up(pieces, 0)
    while pieces:
        try:
            if not (count := lane.recvmsg_into(pieces[:_MOST_PIECES])[0]):
                raise ConnectionResetError
            _use_up(pieces, count)
        except BlockingIOError:
            pass
        if pieces:
            yield False


def receive_now(lane: socket.socket, into: Any) -> int:
    """Return how many bytes were there. The usual reply is whole, and then needs no `fill`."""
    try:
        return lane.recv_into(into)
    except BlockingIOError:
        return 0


def ask(lane: socket.socket, request: bytes, least: int, most: int) -> Steps[bytes]:
    """Send what is left of a request, and return the first bytes of its reply."""
    if request and (sent := lane.send(request, _NO_SIGNAL)) < len(request):
        yield from send(lane, [memoryview(request)[sent:]])
    start = b""
    while len(start) < least:
        yield False
        try:
            if not (more := lane.recv(most - len(start))):
                raise ConnectionResetError
            start += more
        except BlockingIOError:
            pass
    return start


class Lane(ABC):
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    @abstractmethod
    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        """Raises Expired, or another OSError if the lane breaks."""

    def interrupt(self) -> None:
        """Break it, from any thread. This ends it for the server even if a fork has a copy."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()


class BlockingLane(Lane):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        self._polls = select.poll(), select.poll()
        for poll, event in zip(self._polls, (select.POLLIN, select.POLLOUT), strict=True):
            poll.register(connected, event)

    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        try:
            while True:
                poll = self._polls[next(steps)]
                if (left := deadline - time.monotonic()) <= 0:
                    raise Expired
                poll.poll(1000 * (left if left < _LONGEST_POLL else _LONGEST_POLL))
        except StopIteration as finished:
            result: _T = finished.value
            return result


class AsyncioLane(Lane):
    """The loop's callbacks take the steps, so a caller is woken once, for its whole reply."""

    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        self._loop = asyncio.get_running_loop()
        self._fd = connected.fileno()
        self._alarm = DeadlineTimer(self._loop)
        self._work: tuple[Steps[Any], asyncio.Future[Any]] | None = None
        self._reading = self._writing = False

    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        outcome: asyncio.Future[_T] = self._loop.create_future()
        self._work = steps, outcome
        self._alarm.set(deadline, self._expire)
        try:
            self._step()
            return await outcome
        finally:
            self._work = None
            self._alarm.clear()

    def _expire(self) -> None:
        if self._work is not None and not self._work[1].done():
            self._work[1].set_exception(Expired())

    def _step(self) -> None:
        if self._work is None or self._work[1].done():
            return self._watch(False, False)  # Or a socket that has hung up would spin the loop.
        steps, outcome = self._work
        writing = False
        try:
            writing = next(steps)
        except StopIteration as finished:
            outcome.set_result(finished.value)
        except Exception as error:
            outcome.set_exception(error)
        # Reading stays on between requests, since each change is a system call.
        if not self._reading or writing != self._writing:
            self._watch(True, writing)

    def _watch(self, reading: bool, writing: bool) -> None:
        loop, fd = self._loop, self._fd
        if reading != self._reading:
            loop.add_reader(fd, self._step) if reading else loop.remove_reader(fd)
        if writing != self._writing:
            loop.add_writer(fd, self._step) if writing else loop.remove_writer(fd)
        self._reading, self._writing = reading, writing

    def close(self) -> None:
        if not self._loop.is_closed():
            self._watch(False, False)
            self._alarm.stop()
        super().close()
