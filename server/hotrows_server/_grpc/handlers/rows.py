"""This module has the handlers of Read, Write and Stream. The engine parses their messages."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable

from hotrows import InvalidRequest
from hotrows._wire.lane_frames import LaneOffer
from hotrows._wire.protocol import INSTANCE_HEADER, LANE_HEADER
from hotrows._wire.requests import encode_run_reply
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import stopping_error
from hotrows_server._grpc.failures import end_call
from hotrows_server._grpc.handlers.pipeline import StreamPipeline
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._native import peek, peek_run

# This function takes (message, writes, timeout, call), and answers a ReadRequest, a WriteRequest
# or, if `writes` is None, a StreamRequest.
Run = Callable[[bytes, bool | None, float, Call], Awaitable[bytes]]
# This function takes (message, timeout, call), and answers a RunModelRequest.
RunModel = Callable[[memoryview, float, Call], Awaitable[bytes]]


class RowHandlers:
    """A `RowHandlers` receives reads and writes, and passes each message to `run`.

    In the owner, `run` is the Dispatcher's. In a worker, it is the LaneRelay's.
    """

    def __init__(
        self, run: Run, run_model: RunModel, server: GrpcServer, lane: LaneOffer | str
    ) -> None:
        """`lane` is the offer to send to clients, or the reason that there is no lane."""
        self._run, self._run_model, self._lane = run, run_model, lane
        self._server, self._drain, self._errors = server, server.drain, server.errors

    def handlers(self) -> dict[str, Handler]:
        return {
            "Read": functools.partial(self._unary, False),
            "Write": functools.partial(self._unary, True),
            "Stream": self._stream,
        }

    async def _unary(self, writes: bool, call: Call) -> bytes:
        message = await call.request()
        with self._drain:
            return await self._run(message, writes, call.time_remaining(), call)

    async def _stream(self, call: Call) -> None:
        if not self._drain.begun:
            lane, client = self._lane, call.connection.number
            offer = LaneOffer.rejection(lane) if isinstance(lane, str) else lane.header(client)
            own = (INSTANCE_HEADER, self._server.instance()), (LANE_HEADER, offer)
            await call.context.send_initial_metadata((*self._server.headers(), *own))
            if not await self._one_at_a_time(call):
                return
        call.sending(0)
        await end_call(call.context, stopping_error())

    async def _one_at_a_time(self, call: Call) -> bool:
        """Answer requests in order, until one has a request id, which starts pipelining.

        Return True if a shutdown ended the stream, in which case the client may have more to send.
        """
        drain = self._drain
        while not drain.begun:
            if (message := await call.receive()) is None:
                return False
            if peek(message)[0]:
                (pipeline := StreamPipeline(call, drain, self._answer)).start(message)
                del message
                return await self._many_at_a_time(call, pipeline)
            with drain:
                reply = await self._answer(message, call)
                del message  # Otherwise a stalled or idle stream would keep large messages alive.
                await call.send(reply)
                del reply
        return True

    async def _many_at_a_time(self, call: Call, pipeline: StreamPipeline) -> bool:
        try:
            while not self._drain.begun and (message := await call.receive()) is not None:
                pipeline.start(message)
                del message
                await pipeline.wait_for_room()
            await pipeline.finish()
        except asyncio.CancelledError:
            # The call's error will say that unanswered requests did not run, so the running
            # requests are answered first.
            if call.end_error is not None:
                await pipeline.finish()
            raise
        finally:
            pipeline.cancel()
        return self._drain.begun

    async def _answer(self, message: bytes, call: Call) -> bytes:
        try:
            if call.write_denial and peek(message)[1]:
                self._errors.log_denial(call.connection.name, call.write_denial)
                raise call.write_denial._with()
            if (run := peek_run(message)) is None:
                return await self._run(message, None, math.inf, call)
            number, timeout, request = run
            if not timeout > 0:
                raise InvalidRequest(f"timeout must be at least 0 seconds, not {timeout}")
            return encode_run_reply(number, await self._run_model(request, timeout, call))
        except Exception as error:
            return self._errors.reply(error, peek(message)[0])
