"""Runs a worker's reads and writes on the owner, over lanes. The owner makes the replies."""

import asyncio
import logging
import math
import os
import socket
import time
from typing import NoReturn

from hotrows import Overloaded
from hotrows._wire import lane_frames
from hotrows._wire.error_codec import parse_error
from hotrows._wire.lane_socket import AsyncioLane, Steps, ask, fill, receive_now, send
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.dispatcher import too_much_arriving, unchecked_op
from hotrows_server._grpc.overload.reply_limiter import ReplyLimiter
from hotrows_server._metrics import RequestCounters
from hotrows_server._native import OP_LABELS, unfilled_bytes
from hotrows_server._workers.shared_state import WorkerConfig

_log = logging.getLogger("hotrows")

_ASKS = {False: lane_frames.READ, True: lane_frames.WRITE, None: lane_frames.STREAM}
_RELEASE = lane_frames.request_head(0, lane_frames.RELEASE, 1, 0)
# A lane's next request releases its last one's place. Under load, that comes sooner than this.
_RELEASE_AFTER = 0.005
# Places that are kept so may be one part in this many of the queue, over all workers.
_KEPT_PARTS = 16
_MOST_IDLE = 256
_HEAD_BYTES = lane_frames.REPLY_HEAD.size
_JOINED_UP_TO = 64 << 10  # Bytes. A smaller message is quicker to copy than to send apart.
_BUFFER_BYTES = 4 << 20


def _exchange(
    lane: socket.socket, head: bytes, message: bytes
) -> Steps[tuple[int, int, bool, bytes]]:
    if len(message) > _JOINED_UP_TO:
        yield from send(lane, [head, message])
        head = message = b""
    start = yield from ask(lane, head + message, _HEAD_BYTES, _HEAD_BYTES)
    size, answer, op, writes, _ = lane_frames.REPLY_HEAD.unpack(start)
    reply, room = unfilled_bytes(size)
    if (count := receive_now(lane, room)) < size:
        yield from fill(lane, [room[count:]])
    return answer, op, writes, reply


def _lost(error: OSError) -> NoReturn:
    """A write may have applied. Callers know what a broken connection means; no error says it."""
    _log.critical("a worker lost its lane to the owner (%r), and is exiting", error)
    os._exit(1)


def _release(lane: AsyncioLane) -> None:
    try:
        lane.socket.send(_RELEASE)
    except OSError as error:
        _lost(error)


class Relay:
    """Each request has a lane to itself, so closing that withdraws it, and none waits for another.

    A request keeps its place in the owner's queue until its reply has left this process.
    """

    def __init__(self, brief: WorkerConfig, tally: RequestCounters) -> None:
        self._owner = brief.owner
        requests, size = brief.queue_limit
        self._most_kept = requests // (_KEPT_PARTS * brief.options.workers)
        self._largest_kept = size // requests
        # For requests that are with the owner, which holds them before it checks.
        self._room = size
        self._tally = tally
        self._window = ReplyLimiter()
        self._loop = asyncio.get_running_loop()
        self._idle: list[AsyncioLane] = []
        # Those that are idle with a place: since the last release, and since before it.
        self._holding: set[AsyncioLane] = set()
        self._overdue: set[AsyncioLane] = set()
        self._release_due = False

    async def run(self, message: bytes, writes: bool | None, timeout: float, call: Call) -> bytes:
        began = time.perf_counter()
        op = lane = None
        head = lane_frames.request_head(
            len(message), _ASKS[writes], call.connection.number, timeout
        )
        self._room -= len(message)
        try:
            if self._room < 0:
                raise too_much_arriving()
            lane = self._idle.pop() if self._idle else self._open()
            self._holding.discard(lane)
            self._overdue.discard(lane)
            steps = _exchange(lane.socket, head, message)
            answer, code, writes, reply = await lane.run(steps, math.inf)
            op = OP_LABELS[code]
            if answer != lane_frames.DONE:
                self._rest(lane)
                lane = None
                raise parse_error(reply)
            if not self._window.try_enter(call):
                await self._window.enter(call)
            self._window.enlarge(call, len(reply))
            call.unsent, lane = (lane, writes, self._sent), None
            return reply
        except OSError as error:
            _lost(error)
        except asyncio.CancelledError:
            self._tally.count_cancelled()
            raise
        finally:
            self._room += len(message)
            self._tally.observe[op or unchecked_op(message, writes)](time.perf_counter() - began)
            if lane is not None:
                self._window.leave(call)
                lane.close()

    def _open(self) -> AsyncioLane:
        connected = None
        try:
            connected = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            connected.connect(self._owner.lane_address)
            connected.send(lane_frames.key_frame(self._owner.key))
        except OSError as error:
            if connected is not None:
                connected.close()
            raise Overloaded(
                f"the server has no socket to spare for this request ({error.strerror}); try again "
                "later, or send fewer at once"
            ) from None
        return AsyncioLane(connected)

    def _sent(self, call: Call, lane: AsyncioLane, writes: bool) -> None:
        self._tally.observe_send[writes](time.perf_counter() - call.sending_since)
        self._window.leave(call)
        if not self._rest(lane):
            return
        kept = len(self._holding) + len(self._overdue)
        if kept >= self._most_kept or call.reply_bytes > self._largest_kept:
            return _release(lane)
        self._holding.add(lane)
        if not self._release_due:
            self._release_due = True
            self._loop.call_later(_RELEASE_AFTER, self._release_overdue)

    def _rest(self, lane: AsyncioLane) -> bool:
        """Return whether it stays open."""
        if len(self._idle) >= _MOST_IDLE:
            lane.close()
            return False
        self._idle.append(lane)
        return True

    def _release_overdue(self) -> None:
        for lane in self._overdue:
            _release(lane)
        self._overdue, self._holding = self._holding, set()
        self._release_due = bool(self._overdue)
        if self._release_due:
            self._loop.call_later(_RELEASE_AFTER, self._release_overdue)
