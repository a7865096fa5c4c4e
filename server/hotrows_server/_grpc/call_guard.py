"""This module admits every gRPC call, and checks its token before any of its request is read."""

import asyncio
import enum
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import grpc

from hotrows import Denied, Unavailable
from hotrows._common.errors import Reason
from hotrows._wire.protocol import INSTANCE_HEADER
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.failures import ErrorReporter, end_call
from hotrows_server._grpc.sockets import socket_name

# A handler returns the call's only reply, or sends a stream of replies and returns None.
Handler = Callable[[Call], Awaitable[bytes | None]]


class Permission(enum.Enum):
    """A `Permission` is the level of access that an RPC requires of its caller."""

    NONE = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()


class Route(NamedTuple):
    """A `Route` says how one RPC is served."""

    handler: Handler
    permission: Permission
    streams: bool  # Whether the RPC sends a stream of replies.


class CallGuard:
    """A `CallGuard` admits each call, runs its handler, and turns errors into gRPC statuses.

    To be admitted, a call needs a valid token, a server that has recovered its tables, and room
    under the limit on streams.
    """

    def __init__(
        self,
        access: Access,
        connections: Connections,
        errors: ErrorReporter,
        ready: Callable[[], bool],
        instance: Callable[[], str],
    ) -> None:
        self._access = access
        self._connections = connections
        self._errors = errors
        self._ready = ready
        self._instance = instance

    def handler(self, route: Route) -> Any:
        # Every RPC is registered as taking a stream of requests. That is the same on the wire, and
        # it stops gRPC from receiving a whole unary request before the token has been checked.
        serve: Any = functools.partial(self._serve, route)
        if route.streams:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)

    def _admit(self, permission: Permission, context: Any) -> Call:
        if permission is Permission.NONE:
            return self._connections.open_health_check(context)
        metadata = context.invocation_metadata()
        try:
            write_denial = self._access.check(metadata)
            if permission is Permission.WRITE and write_denial:
                raise write_denial._with()
        except Denied as denied:
            self._errors.log_denial(socket_name(context.peer()), denied)
            raise
        if not self._ready():
            raise Unavailable("the server is recovering its tables from disk; try again shortly")
        if any(key == INSTANCE_HEADER and value != self._instance() for key, value in metadata):
            raise Unavailable(
                "the call reached another server than the one that it was meant for",
                reason=Reason.ANOTHER_SERVER,
            )
        return self._connections.open(context, write_denial)

    async def _serve(self, route: Route, _: object, context: Any) -> bytes | None:
        call = None
        try:
            call = self._admit(route.permission, context)
            reply = await route.handler(call)
            call.sending(len(reply or b""))
            return reply
        except asyncio.CancelledError:
            if call is None or call.end_error is None:
                raise
            error = call.end_error
            # An idle call is ended with Unavailable, which does not count as a failure.
            if not isinstance(error, Unavailable):
                self._errors.record(error)
        except grpc.aio.AbortError:  # The handler has ended the call.
            raise
        except grpc.aio.InternalError:  # The caller has gone, so gRPC is to send nothing more.
            raise asyncio.CancelledError from None
        except Exception as raised:
            error = self._errors.record(raised)
        # The call is ended outside the `except` block, so that no traceback keeps the request alive
        # while the status waits to be sent. Chained exceptions have tracebacks too, which `raise
        # ... from None` hides but does not free.
        error.__context__ = error.__cause__ = None
        if call is not None:
            call.sending(0)
        await end_call(context, error.with_traceback(None))
