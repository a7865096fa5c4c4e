"""This module sends a worker's requests of the data path to the owner over lanes.

The owner encodes each reply, and the worker receives it into the `bytes` that gRPC will send.
"""

import asyncio
import logging
import math
import os
import socket
import struct
import time
from typing import NoReturn

from hotrows import Overloaded
from hotrows._wire import lane_frames
from hotrows._wire.error_codec import parse_error
from hotrows._wire.lane_frames import Method
from hotrows._wire.lane_socket import AsyncioLane, Steps, fill, receive_now, receive_start, send
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.dispatcher import too_many_large_requests
from hotrows_server._grpc.overload.reply_limiter import ReplyLimiter
from hotrows_server._metrics import RequestCounters
from hotrows_server._native import CLIENT_ADDRESS_BYTES, OP_LABELS, peek, uninitialised_bytes
from hotrows_server._workers.shared_state import WorkerConfig

_log = logging.getLogger("hotrows")

# A worker follows each header with the address of the request's client, padded with zeros.
_address = struct.Struct(f"{CLIENT_ADDRESS_BYTES}s").pack
_RELEASE = lane_frames.request_head(0, Method.RELEASE, 0, 1, 1, 0, 0) + _address(b"")
# A lane's next request releases the queue slot of its previous one, and under load it comes within
# this many seconds. Otherwise the worker sends a release frame.
_RELEASE_AFTER = 0.005
# The idle lanes of all workers together may keep the queue's slots divided by this number.
_KEPT_SLOTS_DIVISOR = 16
_MAX_IDLE_LANES = 256
_HEADER_BYTES = lane_frames.REPLY_HEAD.size
_BUFFER_BYTES = 4 << 20


def _exchange(
    lane: socket.socket, header: bytes, message: bytes
) -> Steps[tuple[int, int, bool, bytes]]:
    """Send a request, and return the reply's status, label, whether it wrote, and its message."""
    yield from send(lane, [header, message], len(header) + len(message))
    start = yield from receive_start(lane, _HEADER_BYTES, _HEADER_BYTES)
    size, status, label, writes, _ = lane_frames.REPLY_HEAD.unpack(start)
    reply, buffer = uninitialised_bytes(size)
    if (count := receive_now(lane, buffer, size)) < size:
        yield from fill(lane, [buffer[count:]])
    return status, label, writes, reply


def _label_before_reply(method: Method, message: bytes) -> str:
    """Return the metrics' label for a request that ended before the owner had answered it."""
    if method is Method.STREAM:
        return "write" if peek(message)[1] else "read"
    return method.name.lower()


def _exit_on_lost_lane(error: OSError) -> NoReturn:
    """Exit the worker, because a write may or may not have been applied.

    No error status can say that, but a client knows that a broken connection means it.
    """
    _log.critical("a worker lost its lane to the owner (%r), and is exiting", error)
    os._exit(1)


def _release(lane: AsyncioLane) -> None:
    try:
        lane.socket.send(_RELEASE)
    except OSError as error:
        _exit_on_lost_lane(error)


class LaneRelay:
    """A `LaneRelay` does the Dispatcher's job in a worker, by sending requests to the owner.

    Each request has a lane to itself, so no request waits for another, and closing the lane
    withdraws the request. A request keeps its slot in the owner's queue until its reply has left
    the worker.
    """

    def __init__(self, config: WorkerConfig, counters: RequestCounters) -> None:
        self._owner = config.owner
        requests, size = config.queue_limit
        self._max_kept_slots = requests // (_KEPT_SLOTS_DIVISOR * config.options.workers)
        self._max_kept_bytes = size // requests
        # This bounds the bytes in flight, which the owner must hold before it can validate them.
        self._free_bytes = size
        self._counters = counters
        self._limiter = ReplyLimiter()
        self._loop = asyncio.get_running_loop()
        self._idle: list[AsyncioLane] = []
        # These idle lanes still hold a queue slot. `_holding` has those that became idle since the
        # timer last fired, and `_overdue` those that it will release next.
        self._holding: set[AsyncioLane] = set()
        self._overdue: set[AsyncioLane] = set()
        self._release_due = False

    async def run(self, method: Method, message: bytes, timeout: float, call: Call) -> bytes:
        began = time.perf_counter()
        op = lane = None
        client = call.connection
        header = lane_frames.request_head(len(message), method, 0, 1, client.number, timeout, 0)
        header += _address(client.name.encode())
        self._free_bytes -= len(message)
        try:
            if self._free_bytes < 0:
                raise too_many_large_requests()
            lane = self._idle.pop() if self._idle else self._open()
            self._holding.discard(lane)
            self._overdue.discard(lane)
            steps = _exchange(lane.socket, header, message)
            status, code, writes, reply = await lane.run(steps, math.inf)
            op = OP_LABELS[code]
            if status != lane_frames.DONE:
                self._return_to_pool(lane)
                lane = None
                raise parse_error(reply)
            if not self._limiter.try_acquire(call):
                await self._limiter.acquire(call)
            self._limiter.charge(call, len(reply))
            call.pending_reply, lane = (lane, writes, self._sent), None
            return reply
        except OSError as error:
            _exit_on_lost_lane(error)
        except asyncio.CancelledError:
            self._counters.count_cancelled()
            raise
        finally:
            self._free_bytes += len(message)
            op = op or _label_before_reply(method, message)
            self._counters.observe[op](time.perf_counter() - began)
            if lane is not None:
                self._limiter.release(call)
                lane.close()

    def _open(self) -> AsyncioLane:
        connected = None
        try:
            connected = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            connected.connect(self._owner.lane_address)
            connected.send(self._owner.key.encode())
        except OSError as error:
            if connected is not None:
                connected.close()
            raise Overloaded(
                f"the server has no socket to spare for this request ({error.strerror}); try again "
                "later, or send fewer at once"
            ) from None
        return AsyncioLane(connected)

    def _sent(self, call: Call, lane: AsyncioLane, writes: bool) -> None:
        self._counters.observe_send[writes](time.perf_counter() - call.sending_since)
        self._limiter.release(call)
        if not self._return_to_pool(lane):
            return
        kept = len(self._holding) + len(self._overdue)
        if kept >= self._max_kept_slots or call.reply_bytes > self._max_kept_bytes:
            return _release(lane)
        self._holding.add(lane)
        if not self._release_due:
            self._release_due = True
            self._loop.call_later(_RELEASE_AFTER, self._release_overdue)

    def _return_to_pool(self, lane: AsyncioLane) -> bool:
        """Keep a lane for reuse, or close it if the pool is full. Return whether it was kept."""
        if len(self._idle) >= _MAX_IDLE_LANES:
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
