"""The peer of a remote lookup: a gRPC stream, set up as hotrows is, that only returns bytes."""

import asyncio
import functools
import os
import sys
from typing import Any

import grpc
import uvloop

from hotrows_server._rpc.server import grpc_options
from hotrows_server._rpc.tuning import tune_process

ROW_BYTES = 256


@functools.cache
def reply_to(request_bytes: int) -> bytes:
    return os.urandom(request_bytes // 8 * ROW_BYTES)


async def stream(_: object, context: Any) -> None:
    while isinstance(request := await context.read(), bytes):
        await context.write(reply_to(len(request)))


async def serve() -> None:
    handlers: dict[str, Any] = {"Stream": grpc.stream_stream_rpc_method_handler(stream)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Bytes", handlers)],
        options=grpc_options(256 << 20),
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the benchmark is done.
    await server.stop(0)


if __name__ == "__main__":
    tune_process()
    uvloop.run(serve())
