"""This module forwards a worker's calls to the owner by gRPC, unless they go by lane."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

import grpc

from hotrows._wire import rpcs
from hotrows._wire.grpc_calls import OPTIONS
from hotrows._wire.protocol import ERROR_FIELDS_TRAILER, ERROR_TRAILER
from hotrows_server._grpc import health
from hotrows_server._grpc.call_guard import Handler, Route
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.connections import CLIENT_HEADER
from hotrows_server._grpc.drain import Drain, stopping_error
from hotrows_server._workers.shared_state import OwnerInfo


class GrpcForwarder:
    """A `GrpcForwarder` passes calls on to the owner, which counts them in the metrics."""

    def __init__(self, owner: OwnerInfo, drain: Drain) -> None:
        options = [*OPTIONS, ("grpc.enable_http_proxy", 0)]
        self._channel: Any = grpc.aio.insecure_channel(owner.grpc_address, options)
        self._token = "authorization", f"Bearer {owner.key}"
        self._drain = drain

    def handlers(self) -> dict[str, Handler]:
        handlers: dict[str, Handler] = {}
        for rpc in rpcs.RPCS.values():
            if rpc.client_streaming:
                forward: Any = self._forward_steps
            else:
                forward = self._forward_replies if rpc.server_streaming else self._forward_unary
            handlers[rpc.name] = functools.partial(forward, rpc.path, self._drain)
        return handlers

    def health_routes(self) -> dict[str, Route]:
        always = contextlib.nullcontext()  # Health checks are answered during a drain too.
        check = functools.partial(self._forward_unary, health.CHECK, always)
        watch = functools.partial(self._forward_replies, health.WATCH, always)
        return health.routes(check, watch)

    def _metadata(self, call: Call) -> tuple[tuple[str, str], ...]:
        return self._token, (CLIENT_HEADER, str(call.connection.number))

    async def close(self) -> None:
        await self._channel.close()

    @contextlib.asynccontextmanager
    async def _upstream_call(self, method: Any, call: Call, *request: bytes) -> AsyncIterator[Any]:
        """Open a call to the owner. If either this call or the client's ends, end the other too."""
        metadata = self._metadata(call)
        upstream = method(*request, timeout=call.context.time_remaining(), metadata=metadata)
        del request
        try:
            yield upstream
        except grpc.aio.AioRpcError as error:
            ours = ERROR_TRAILER, ERROR_FIELDS_TRAILER
            trailers = tuple(each for each in error.trailing_metadata() or () if each[0] in ours)
            call.sending(0)
            await call.context.abort(error.code(), error.details() or "", trailers)
        finally:
            upstream.cancel()

    async def _forward_unary(self, path: str, drain: Any, call: Call) -> bytes:
        calling = self._upstream_call(self._channel.unary_unary(path), call, await call.request())
        with drain:
            async with calling as upstream:
                reply: bytes = await upstream
        return reply

    async def _forward_replies(self, path: str, drain: Any, call: Call) -> None:
        calling = self._upstream_call(self._channel.unary_stream(path), call, await call.request())
        with drain:
            async with calling as upstream:
                while isinstance(reply := await upstream.read(), bytes):
                    await call.send(reply)

    async def _forward_steps(self, path: str, drain: Drain, call: Call) -> None:
        """Forward a stream's requests one at a time, each after the reply to the one before.

        The server may end a call while it waits for a request. None of its requests may be running
        at the owner at that moment.
        """
        call.has_pending_work = True
        if drain.begun:
            raise stopping_error()
        async with self._upstream_call(self._channel.stream_stream(path), call) as upstream:
            # A rejected call has no headers.
            if headers := tuple(await upstream.initial_metadata() or ()):
                await call.context.send_initial_metadata(headers)
            while True:
                reply = asyncio.ensure_future(upstream.read())
                try:
                    if not await self._forward_step(call, upstream, reply):
                        return
                finally:
                    reply.cancel()

    async def _forward_step(self, call: Call, upstream: Any, reply: asyncio.Future[Any]) -> bool:
        """Forward one request and its reply. Return False if either side has ended instead."""
        if self._drain.begun:
            raise stopping_error()
        request = asyncio.ensure_future(call.receive())
        try:
            await asyncio.wait([request, reply], return_when=asyncio.FIRST_COMPLETED)
        finally:
            request.cancel()
        if reply.done():
            reply.result()  # This raises the owner's error, if there is one.
            return False
        if (message := request.result()) is None:
            return False
        with self._drain:
            with contextlib.suppress(asyncio.InvalidStateError):  # The read raises the cause.
                await upstream.write(message)
            del message, request
            if more := isinstance(answer := await reply, bytes):
                await call.send(answer)
        return more
