"""This module sends a request and receives its reply, on one lane or on several at once.

Arrays are sent from the caller's memory, and received into the arrays that the caller will get.
"""

import asyncio
import concurrent.futures
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.errors import Unavailable
from hotrows._common.planning.plan import Plan
from hotrows._transport.lanes.connecting import set_send_timeout
from hotrows._transport.waiting import on_a_thread
from hotrows._wire.error_codec import parse_error
from hotrows._wire.grpc_calls import time_left
from hotrows._wire.lane_frames import (
    DONE,
    ERROR,
    NOT_RUN,
    PART_UNIT,
    REPLY_HEAD,
    range_of_part,
    request_head,
)
from hotrows._wire.lane_rows import DIM_BYTES, allocate_results
from hotrows._wire.lane_socket import (
    BlockingLane,
    Expired,
    Lane,
    Steps,
    fill,
    receive_now,
    receive_start,
    send,
)
from hotrows._wire.requests import Parts

_HEADER_BYTES = REPLY_HEAD.size
_FIRST_BYTES = 16 << 10  # A reply message of up to this size is received in one call.

# A reply is its status, its version, its size, and its body. The body of a read that succeeded is
# its list of results, and any other body is a message as bytes or as a memoryview.
Reply = tuple[int, int, int, Any]
_NOT_SENT: Reply = NOT_RUN, 0, 0, None  # The server does not run a request that is incomplete.


def error_in(reply: Reply) -> Exception:
    """Return the error of a reply whose status is not DONE."""
    if reply[0] == ERROR:
        return parse_error(bytes(reply[3]))
    return Unavailable("the lane was closed before the server had this request")


def _flat(arrays: list[NDArray[Any]]) -> list[Any]:
    return [each.reshape(-1).view(np.uint8) for each in arrays]


def _start_reply(
    lane: socket.socket, plans: list[Plan] | None
) -> Steps[tuple[Reply, list[NDArray[Any]], int]]:
    """Receive enough of a reply to allocate its memory. `plans` are those of a read.

    Return the reply, the arrays that the rest of its body must fill, and the size of that rest.
    """
    wanted = _FIRST_BYTES if plans is None else DIM_BYTES * len(plans)
    start = yield from receive_start(lane, _HEADER_BYTES, _HEADER_BYTES + wanted)
    size, status, _, _, version = REPLY_HEAD.unpack_from(start)
    body = start[_HEADER_BYTES : _HEADER_BYTES + size]  # A stopping server's NOT_RUN may follow.
    if plans is None or status != DONE:
        if len(body) == size:
            return (status, version, size, body), [], 0
        message = np.empty(size, np.uint8)
        message.data[: len(body)] = body
        return (status, version, size, message.data), [message[len(body) :]], size - len(body)
    if len(body) < wanted:
        yield from fill(lane, [more := bytearray(wanted - len(body))])
        body += more
    results, arrays = allocate_results(plans, body, version)
    rest = arrays[0].nbytes if len(arrays) == 1 else sum(each.nbytes for each in arrays)
    if rest != size - wanted:
        raise OSError("the reply does not match its request")
    return (status, version, size, results), arrays, rest


def exchange(
    lane: socket.socket, header: bytes, body: Parts, size: int, plans: list[Plan] | None
) -> Steps[Reply]:
    """Run a request of `size` bytes on one lane."""
    try:
        yield from send(lane, [header, *body], len(header) + size)
    except OSError:
        return _NOT_SENT
    reply, arrays, rest = yield from _start_reply(lane, plans)
    if rest:
        # Usually there is one array, and all of its bytes have arrived.
        count = receive_now(lane, arrays[0], rest) if len(arrays) == 1 else 0
        if count < rest:
            buffers = _flat(arrays)
            yield from fill(lane, [buffers[0][count:], *buffers[1:]])
    return reply


def exchange_large(
    lane: socket.socket, header: bytes, body: Parts, size: int, plans: list[Plan] | None
) -> Steps[Reply]:
    """Run a request on one lane, and allow it the time that a slow link may need."""
    set_send_timeout(lane, large=True)
    reply = yield from exchange(lane, header, body, size, plans)
    set_send_timeout(lane, large=False)
    return reply


def _slice(buffers: Sequence[Any], first: int, last: int) -> list[Any]:
    """Return views of the bytes from `first` to `last` of flat byte buffers."""
    views, start = [], 0
    for buffer in buffers:
        if max(first, start) < min(last, start + len(buffer)):
            views.append(memoryview(buffer)[max(first - start, 0) : last - start])
        start += len(buffer)
    return views


def _start_on_a_thread(lane: Lane, steps: Steps[None]) -> concurrent.futures.Future[None]:
    """Run steps on a helper thread, which blocks on the socket until it is done or interrupted."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            lane.socket.setblocking(True)
            for _ in steps:
                pass
            lane.socket.setblocking(False)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    on_a_thread(run)
    return future


async def _move_parts(
    lanes: list[Lane], size: int, steps_for: Callable[[int, int, int], Steps[None]], deadline: float
) -> None:
    """Move each lane's part of a body. `steps_for` takes a part's index, its start and its end.

    Threads move the large parts, since a socket call releases the GIL while it copies. The caller
    moves the first part, and those that are only a header.
    """
    futures, own = [], []
    try:
        for part, lane in enumerate(lanes):
            first, last = range_of_part(size, part, len(lanes))
            steps = steps_for(part, first, last)
            if part and last - first >= PART_UNIT:
                futures.append(_start_on_a_thread(lane, steps))
            else:
                own.append((lane, steps))
        for lane, steps in own:
            await lane.run(steps, deadline)
        for future in futures:
            try:
                if future.done() or isinstance(lanes[0], BlockingLane):
                    future.result(time_left(deadline))
                else:
                    await asyncio.wait_for(asyncio.wrap_future(future), time_left(deadline))
            except TimeoutError:
                raise Expired from None
    except BaseException:
        # The threads must stop using the caller's arrays before the call returns.
        for lane in lanes:
            lane.interrupt()
        concurrent.futures.wait(futures)
        raise


async def exchange_in_parts(
    lanes: list[Lane],
    method: int,
    client: int,
    timeout: float,
    body: Parts,
    size: int,
    plans: list[Plan] | None,
    deadline: float,
) -> Reply:
    """Run a request whose body and whose reply are each spread over several lanes."""
    transfer = int.from_bytes(os.urandom(8))

    def send_part(part: int, first: int, last: int) -> Steps[None]:
        header = request_head(size, method, part, len(lanes), client, timeout, transfer)
        buffers = [header, *_slice(body, first, last)]
        set_send_timeout(lanes[part].socket, large=True)
        return send(lanes[part].socket, buffers, len(header) + last - first)

    try:
        await _move_parts(lanes, size, send_part, deadline)
    except Expired:  # A thread may have finished its part just then.
        raise
    except OSError:
        return _NOT_SENT
    reply, arrays, rest = await lanes[0].run(_start_reply(lanes[0].socket, plans), deadline)
    if reply[0] == NOT_RUN:
        return reply
    for lane in lanes:
        set_send_timeout(lane.socket, large=False)
    buffers, received = _flat(arrays), reply[2] - rest

    def receive_part(part: int, first: int, last: int) -> Steps[None]:
        header = bytearray(_HEADER_BYTES if part else 0)
        yield from fill(lanes[part].socket, [header])
        if part and REPLY_HEAD.unpack(header)[:2] != (reply[2], reply[0]):
            raise OSError("the parts of the reply do not match")
        yield from fill(lanes[part].socket, _slice(buffers, first - received, last - received))

    await _move_parts(lanes, reply[2], receive_part, deadline)
    return reply
