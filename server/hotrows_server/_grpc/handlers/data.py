"""This module has the handlers of the data path: reads, writes, searches, runs and dense ops.

The engine parses their messages.
"""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable

from hotrows._wire.lane_frames import LaneOffer, Method
from hotrows._wire.protocol import INSTANCE_HEADER, LANE_HEADER
from hotrows_server._grpc.call_guard import Handler
from hotrows_server._grpc.calls import Call
from hotrows_server._grpc.drain import stopping_error
from hotrows_server._grpc.failures import end_call
from hotrows_server._grpc.handlers.pipeline import StreamPipeline
from hotrows_server._grpc.lanes import LaneOffers
from hotrows_server._grpc.server import GrpcServer
from hotrows_server._native import peek

# This function takes a method, its request, a timeout and the call, and returns the reply.
Run = Callable[[Method, bytes, float, Call], Awaitable[bytes]]


class DataHandlers:
    """A `DataHandlers` receives the requests of the data path, and passes each one to `run`.

    In the owner, `run` is the Dispatcher's. In a worker, it is the LaneRelay's.
    """

    def __init__(self, run: Run, server: GrpcServer, lanes: LaneOffers | str) -> None:
        """`lanes` has the offers to send to clients, or is the reason that there are no lanes."""
        self._run, self._lanes = run, lanes
        self._server, self._drain, self._errors = server, server.drain, server.errors

    def handlers(self) -> dict[str, Handler]:
        return {
            "Read": functools.partial(self._unary, Method.READ),
            "Write": functools.partial(self._unary, Method.WRITE),
            "Search": functools.partial(self._unary, Method.SEARCH),
            "RunModel": functools.partial(self._unary, Method.RUN_MODEL),
            "Compute": functools.partial(self._unary, Method.COMPUTE),
            "Stream": self._stream,
        }

    async def _unary(self, method: Method, call: Call) -> bytes:
        message = await call.request()
        with self._drain:
            return await self._run(method, message, call.time_remaining(), call)

    def _lane_header(self, call: Call) -> str:
        if isinstance(lanes := self._lanes, str):
            return LaneOffer.rejection(lanes)
        offer = lanes.for_readers if call.write_denial else lanes.for_writers
        return offer.header(call.connection.number)

    async def _stream(self, call: Call) -> None:
        if not self._drain.begun:
            own = (INSTANCE_HEADER, self._server.instance()), (LANE_HEADER, self._lane_header(call))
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
            return await self._run(Method.STREAM, message, math.inf, call)
        except Exception as error:
            return self._errors.reply(error, peek(message)[0])
