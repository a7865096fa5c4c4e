"""This module is the client's end of a lane: its socket, with or without TLS.

I/O is written as generators that yield whenever they must wait, so the same code serves a thread
and an event loop. A lane carries one exchange at a time. If an exchange does not finish, the lane
must be closed, so that no other caller receives its reply.
"""

import asyncio
import contextlib
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from ssl import SSLSocket, SSLWantReadError, SSLWantWriteError
from typing import Any, TypeVar

from hotrows._wire.deadline_timer import DeadlineTimer

_T = TypeVar("_T")
# A generator yields True to wait until it can send, and False to wait until it can receive.
Steps = Generator[bool, None, _T]

_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)
_MAX_BUFFERS = 512  # The most that one system call sends from or receives into.
# Up to this many bytes, joining the parts of a message is faster than sending them separately. It
# is also the size of a TLS record.
_MAX_JOINED_BYTES = 16 << 10
# With TLS the client may be the slower end, and so never have to wait. It yields after this many
# bytes anyway, so that an event loop serves its other tasks and the deadline is checked.
_BYTES_PER_TURN = 1 << 20
_LONGEST_POLL = 1e6  # Seconds.
_WOULD_BLOCK = BlockingIOError, SSLWantReadError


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


def send(lane: socket.socket, buffers: list[Any], size: int) -> Steps[None]:
    """Send flat byte buffers that have `size` bytes in all. The list is used up."""
    if size <= _MAX_JOINED_BYTES:
        buffers = [b"".join(buffers)]
    if type(lane) is SSLSocket:
        return (yield from _send_encrypted(lane, buffers))
    while True:
        try:
            if len(buffers) == 1:  # This is the faster call.
                count = lane.send(buffers[0], _NO_SIGNAL)
            else:
                count = lane.sendmsg(buffers[:_MAX_BUFFERS], (), _NO_SIGNAL)
        except BlockingIOError:
            count = 0
        if (size := size - count) == 0:
            return
        _consume(buffers, count)
        yield True


def _send_encrypted(lane: SSLSocket, buffers: list[Any]) -> Steps[None]:
    # Each write makes a record and a system call, so short buffers are joined.
    pieces: list[Any] = []
    short = []
    for buffer in buffers:
        if len(buffer) < _MAX_JOINED_BYTES:
            short.append(buffer)
        else:
            pieces += b"".join(short), buffer
            short = []
    for piece in (*pieces, b"".join(short)):
        rest = memoryview(piece)
        while rest:
            turn = rest[:_BYTES_PER_TURN]
            while turn:
                try:
                    # Unlike `send`, `write` raises on a socket that has lost its TLS session.
                    turn = turn[lane.write(turn) :]
                except SSLWantWriteError:
                    yield True
            if rest := rest[_BYTES_PER_TURN:]:
                yield True


def fill(lane: socket.socket, buffers: list[Any]) -> Steps[None]:
    """Receive into flat byte buffers until they are full. The list is used up."""
    if type(lane) is SSLSocket:
        return (yield from _fill_encrypted(lane, buffers))
    _consume(buffers, 0)
    while buffers:
        try:
            # The flag affects only a blocking socket, which then needs the GIL just once.
            if not (count := lane.recvmsg_into(buffers[:_MAX_BUFFERS], 0, socket.MSG_WAITALL)[0]):
                raise ConnectionResetError
            _consume(buffers, count)
        except BlockingIOError:
            pass
        if buffers:
            yield False


def _fill_encrypted(lane: SSLSocket, buffers: list[Any]) -> Steps[None]:
    # OpenSSL may hold bytes that poll() cannot see, so this awaits input only after a failed read.
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            turn = rest[:_BYTES_PER_TURN]
            while turn:
                try:
                    if not (count := lane.recv_into(turn)):
                        raise ConnectionResetError
                    turn = turn[count:]
                except SSLWantReadError:
                    yield False
            if rest := rest[_BYTES_PER_TURN:]:
                yield True  # The socket is writable, so this does not wait.


def receive_now(lane: socket.socket, into: Any, size: int) -> int:
    """Receive up to `size` bytes that have arrived, and return their count."""
    try:
        return lane.recv_into(into, size)
    except _WOULD_BLOCK:
        return 0


def receive_start(lane: socket.socket, least: int, most: int) -> Steps[bytes]:
    """Wait for a reply, and return its first `least` to `most` bytes."""
    start = b""
    while len(start) < least:
        yield False
        try:
            if not (more := lane.recv(most - len(start))):
                raise ConnectionResetError
            start += more
        except _WOULD_BLOCK:
            pass
    return start


class Lane(ABC):
    """A `Lane` is a connected socket that runs exchanges."""

    # These describe the server, as the same fields of a gRPC stream do.
    epoch = 0
    version = 0
    # A pool numbers its sets of lanes, and keeps only those of the newest set. Comparing numbers is
    # faster than finding the lane in a weak set.
    generation = 0

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.used_at = time.monotonic()  # When it was opened, or when its last call began.
        self._polls = select.poll(), select.poll()
        for poll, event in zip(self._polls, (select.POLLIN, select.POLLOUT), strict=True):
            poll.register(connected, event)

    @abstractmethod
    async def run(self, steps: Steps[_T], deadline: float) -> _T:
        """Run an exchange. Raise Expired at the deadline, or another OSError if the lane breaks."""

    def has_ended(self) -> bool:
        """Return whether the server has closed this idle lane, or has said that it will."""
        return bool(self._polls[False].poll(0))

    def interrupt(self) -> None:
        """Shut the socket down, from any thread. This works even if a forked child has a copy."""
        with contextlib.suppress(OSError):
            # SSLSocket's own `shutdown` first turns it into a plain socket, on which another thread
            # could send in the clear.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()


class BlockingLane(Lane):
    """A `BlockingLane` runs an exchange on the caller's thread, and waits with poll()."""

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
