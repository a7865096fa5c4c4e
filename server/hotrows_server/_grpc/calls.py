"""This module has the server's records of a gRPC call and of the connection that carries it."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

from hotrows import Denied, Error, InvalidRequest
from hotrows_server._grpc.sockets import socket_name

_FRAMING_BYTES = 64  # HTTP/2 and TLS add about this much to a small message.


class ClientConnection:
    """A `ClientConnection` is one gRPC connection, which counts as one client for fairness.

    Each client gets a fair share of the engine's queue and of the limit on streams.
    """

    def __init__(self, peer: str, number: int | None = None) -> None:
        self.name = socket_name(peer)
        # The client's lanes identify it by this number, so other clients must not be able to guess
        # it.
        self.number = number or 1 + secrets.randbits(63)
        self.calls: dict[Call, None] = {}  # This is an ordered set, with the oldest call first.
        self.delivered_bytes = 0  # These are the received bytes that gRPC no longer holds.
        self.reply_permits = 0  # The ReplyLimiter keeps this count.


class Call:
    """A `Call` is one gRPC call, or one of the concurrent requests of a pipelined stream.

    Handlers receive and send through it, so that the server knows what each call is waiting for and
    how much memory it holds.
    """

    __slots__ = (
        "connection",
        "context",
        "end_error",
        "has_pending_work",
        "pending_reply",
        "reply_bytes",
        "sending_since",
        "task",
        "unsent_requests",
        "waiting",
        "write_denial",
    )

    def __init__(
        self, context: Any, connection: ClientConnection, write_denial: Denied | None
    ) -> None:
        self.context = context
        self.connection = connection
        self.write_denial = write_denial
        self.waiting = False  # Whether it is waiting for a request, which may have partly arrived.
        self.has_pending_work = False  # Whether ending the call while it waits would lose work.
        # For a pipelined stream, these are the requests whose replies have yet to be sent.
        self.unsent_requests: Collection[Call] = ()
        # This is when the unsent reply became ready, on `time.perf_counter`, or 0 if there is none.
        self.sending_since = 0.0
        self.reply_bytes = 0
        self.end_error: Error | None = None
        # These are the object that holds the next reply's queue slot, whether the request is a
        # write, and the callback to run once the reply has been sent.
        self.pending_reply: tuple[Any, bool, Callable[[Call, Any, bool], None]] | None = None
        task = asyncio.current_task()
        assert task is not None
        self.task = task

    def time_remaining(self) -> float:
        seconds: float | None = self.context.time_remaining()
        return math.inf if seconds is None else seconds

    async def receive(self) -> bytes | None:
        """Return the next request, or None if there are no more."""
        self.waiting = True
        try:
            message = await self.context.read()
        finally:
            self.waiting = False
        if not isinstance(message, bytes):
            return None
        self.connection.delivered_bytes += len(message) + _FRAMING_BYTES
        return message

    async def request(self) -> bytes:
        """Return the next request, or raise `InvalidRequest` if there is none."""
        if (message := await self.receive()) is None:
            raise InvalidRequest("the call ended without a request")
        return message

    async def send(self, reply: bytes) -> None:
        """Send a reply and wait until it has left, so a caller that stops reading gets no more."""
        self.sending(len(reply))
        await self.context.write(reply)
        self.sent()

    def sending(self, size: int) -> None:
        """Record that a reply of this size, or the call's status, is waiting to be sent."""
        self.sending_since, self.reply_bytes = time.perf_counter(), size

    def sent(self) -> None:
        """Record that the reply has left or been dropped, and release its queue slot."""
        if self.pending_reply is not None:
            (holder, writes, on_sent), self.pending_reply = self.pending_reply, None
            on_sent(self, holder, writes)
        self.sending_since = 0.0

    def end(self, error: Error) -> None:
        """End the call with an error. The call must be waiting rather than running a request."""
        self.waiting, self.end_error = False, error
        self.task.cancel()
