"""This module is the client's end of a lane: the socket, and the exchanges that run on it.

An exchange is a generator that yields whenever it must wait, so the same code serves a thread and
an event loop. A lane carries one exchange at a time. If an exchange does not finish, the lane must
be closed, so that no other caller receives its reply.
"""

import asyncio
import contextlib
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, TypeVar

import numpy as np

from hotrows._common.errors import Error
from hotrows._common.planning.plan import Plan
from hotrows._common.results import ReadResult
from hotrows._wire.deadline_timer import DeadlineTimer
from hotrows._wire.error_codec import parse_error
from hotrows._wire.lane_frames import DONE, ERROR, REPLY_HEAD
from hotrows._wire.lane_rows import DIM_BYTES, allocate_results

_T = TypeVar("_T")
# An exchange yields True to wait until it can send, and False to wait until it can receive.
Steps = Generator[bool, None, _T]

_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
_MAX_BUFFERS = 512  # The most that one system call receives into.
_LONGEST_POLL = 1e6  # Seconds.


class Expired(OSError):
    """An `Expired` says that an exchange timed out. The other lanes may still be healthy."""


def _consume(buffers: list[Any], count: int) -> None:
    """Remove `count` bytes from the front of the buffers, and then any leading empty buffer."""
    whole = 0
    for buffer in buffers:
        if count < len(buffer):
            buffers[whole] = memoryview(buffer)[count:]
            break
        count -= len(buffer)
        whole += 1
    del buffers[:whole]


def send(lane: socket.socket, buffers: list[Any]) -> Steps[None]:
    """Send flat byte buffers, removing each from the list once it is sent."""
    while True:
        with contextlib.suppress(BlockingIOError):
            _consume(buffers, lane.sendmsg(buffers, (), _NO_SIGNAL))
        if not buffers:
            return
        yield True


def fill(lane: socket.socket, buffers: list[Any]) -> Steps[None]:
    """Receive into flat byte buffers, removing each from the list once it is full."""
    _consume(buffers, 0)
    while buffers:
        try:
            if not (count := lane.recvmsg_into(buffers[:_MAX_BUFFERS])[0]):
                raise ConnectionResetError
            _consume(buffers, count)
        except BlockingIOError:
            pass
        if buffers:
            yield False


def receive_now(lane: socket.socket, into: Any) -> int:
    """Receive the bytes that have arrived, and return their count. Usually that is all of them."""
    try:
        return lane.recv_into(into)
    except BlockingIOError:
        return 0


def ask(lane: socket.socket, request: bytes, least: int, most: int) -> Steps[bytes]:
    """Send the request unless it is empty. Return the reply's first `least` to `most` bytes."""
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
    """A `Lane` is a connected socket that runs exchanges."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    @abstractmethod
    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        """Run an exchange. Raise Expired at the deadline, or another OSError if the lane breaks."""

    def interrupt(self) -> None:
        """Shut the socket down, from any thread. This works even if a forked child has a copy."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()


class BlockingLane(Lane):
    """A `BlockingLane` runs an exchange on the caller's thread, and waits with poll()."""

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
    """An `AsyncioLane` runs an exchange in the event loop's callbacks.

    The calling task therefore wakes only once, when the whole reply has arrived.
    """

    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        self._loop = asyncio.get_running_loop()
        self._fd = connected.fileno()
        self._timer = DeadlineTimer(self._loop)
        self._work: tuple[Steps[Any], asyncio.Future[Any]] | None = None
        self._reading = self._writing = False

    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        outcome: asyncio.Future[_T] = self._loop.create_future()
        self._work = steps, outcome
        self._timer.set(deadline, self._expire)
        try:
            self._step()
            return await outcome
        finally:
            self._work = None
            self._timer.clear()

    def _expire(self) -> None:
        if self._work is not None and not self._work[1].done():
            self._work[1].set_exception(Expired())

    def _step(self) -> None:
        if self._work is None or self._work[1].done():
            # A socket that has hung up is always readable, and would make the loop spin.
            return self._watch(False, False)
        steps, outcome = self._work
        writing = False
        try:
            writing = next(steps)
        except StopIteration as finished:
            outcome.set_result(finished.value)
        except Exception as error:
            outcome.set_exception(error)
        # The reader stays registered between requests, because each change is a system call.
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
            self._timer.stop()
        super().close()


_HEADER_BYTES = REPLY_HEAD.size


def read_rows(
    lane: socket.socket, request: bytes, plans: list[Plan]
) -> Steps[list[ReadResult] | Error | None]:
    """Run a read, and receive its rows directly into the arrays that the caller will get.

    Return the results, or the server's error, or None if the reply is too large for a lane.
    """
    dims_end = _HEADER_BYTES + DIM_BYTES * len(plans)
    start = yield from ask(lane, request, _HEADER_BYTES, dims_end)
    size, status, _, _, version = REPLY_HEAD.unpack_from(start)
    end = _HEADER_BYTES + size
    if (short := (dims_end if status == DONE else end) - len(start)) > 0:
        yield from fill(lane, [rest := bytearray(short)])
        start += rest
    if status != DONE:
        return parse_error(bytes(start[_HEADER_BYTES:])) if status == ERROR else None
    results, arrays = allocate_results(plans, start[_HEADER_BYTES:], version)
    if sum(each.nbytes for each in arrays) != end - dims_end:
        raise OSError("the reply does not match its request")
    yield from fill(lane, [each.reshape(-1).view(np.uint8) for each in arrays])
    return results
