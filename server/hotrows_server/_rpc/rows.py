"""The handlers of Read, Write and Stream. Their messages stay bytes, which the engine parses."""

import asyncio
import math
from typing import Any

import grpc

from hotrows._transport.channel import EPOCH_HEADER, LIMIT_HEADER
from hotrows_server._native import Engine, peek
from hotrows_server._rpc.dispatcher import Dispatcher
from hotrows_server._rpc.drain import Drain, stopping
from hotrows_server._rpc.failures import Failures, end_call


def time_remaining(context: Any) -> float:
    seconds: float | None = context.time_remaining()
    return math.inf if seconds is None else seconds


class RowHandlers:
    def __init__(
        self, dispatcher: Dispatcher, drain: Drain, failures: Failures, engine: Engine
    ) -> None:
        self._run = dispatcher.run
        self._drain = drain
        self._failures = failures
        self._headers = (
            (LIMIT_HEADER, str(engine.max_message_bytes)),
            (EPOCH_HEADER, str(engine.epoch)),
        )

    def handlers(self) -> dict[str, Any]:
        return {
            "Read": grpc.unary_unary_rpc_method_handler(self._read),
            "Write": grpc.unary_unary_rpc_method_handler(self._write),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    async def _read(self, message: bytes, context: Any) -> bytes:
        return await self._unary(message, False, context)

    async def _write(self, message: bytes, context: Any) -> bytes:
        return await self._unary(message, True, context)

    async def _unary(self, message: bytes, writes: bool, context: Any) -> bytes:
        try:
            with self._drain:
                return await self._run(message, writes, time_remaining(context), object())
        except Exception as error:
            await self._failures.abort(context, error)

    async def _stream(self, _: object, context: Any) -> None:
        """Answer one request at a time, so a caller that stops reading is sent nothing more."""
        drain, task, caller = self._drain, asyncio.current_task(), object()
        assert task is not None
        if not drain.begun:
            await context.send_initial_metadata(self._headers)
        while not drain.begun:
            drain.idle.add(task)
            try:
                message = await context.read()
            except asyncio.CancelledError:
                if not drain.begun:
                    raise
                task.uncancel()
                break
            finally:
                drain.idle.discard(task)
            if not isinstance(message, bytes):
                return
            with drain:
                try:
                    reply = await self._run(message, None, math.inf, caller)
                except Exception as error:
                    reply = self._failures.reply(error, peek(message)[0])
                try:
                    await context.write(reply)
                except grpc.aio.InternalError:  # The caller has gone.
                    return
            del message, reply  # Or an idle stream would keep them, however large.
        await end_call(context, stopping())
