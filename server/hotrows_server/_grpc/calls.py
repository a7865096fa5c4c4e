"""A gRPC call, and the connection that it came by."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

from hotrows import Denied, Error, InvalidRequest
from hotrows_server._grpc.sockets import socket_name

_FRAMING_BYTES = 64  # About what HTTP/2 and TLS add to a small message.


class Connection:
    """What the server takes for one client: each gets a fair share of the queue and the streams."""

    def __init__(self, peer: str, number: int | None = None) -> None:
        self.name = socket_name(peer)
        # Its lanes name it by this, so another client must not be able to guess it.
        self.number = number or 1 + secrets.randbits(63)
        self.calls: dict[Call, None] = {}  # The oldest first.
        self.delivered_bytes = 0  # Of the bytes that came by it, those that gRPC no longer holds.
        self.reply_permits = 0  # In the Window.


class Call:
    """Handlers receive and send through this, so that it is known what each call is holding."""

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

    def __init__(self, context: Any, connection: Connection, write_denial: Denied | None) -> None:
        self.context = context
        self.connection = connection
        self.write_denial = write_denial
        self.waiting = False  # For a request, of which a part may have come.
        self.has_pending_work = False  # Whether ending it while it waits would lose something.
        self.unsent_requests: Collection[
            Call
        ] = ()  # If it has many requests, those with a reply to send.
        self.sending_since = 0.0  # On `time.perf_counter`, while a reply has yet to leave.
        self.reply_bytes = 0
        self.end_error: Error | None = None
        # What holds the next reply's place, whether it writes, and whom to tell once it has left.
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
        """As `receive`, for a call that must have one."""
        if (message := await self.receive()) is None:
            raise InvalidRequest("the call ended without a request")
        return message

    async def send(self, reply: bytes) -> None:
        """Return once the reply has left, so a caller that stops reading is sent nothing more."""
        self.sending(len(reply))
        await self.context.write(reply)
        self.sent()

    def sending(self, size: int) -> None:
        self.sending_since, self.reply_bytes = time.perf_counter(), size

    def sent(self) -> None:
        if self.pending_reply is not None:
            (holder, writes, on_sent), self.pending_reply = self.pending_reply, None
            on_sent(self, holder, writes)
        self.sending_since = 0.0

    def end(self, error: Error) -> None:
        """End a call that is running no request."""
        self.waiting, self.end_error = False, error
        self.task.cancel()
