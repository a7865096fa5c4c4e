"""This module runs a plain grpc.aio stream server, with the same options and tuning as hotrows.

A request is an array of ids. The arguments are a port, and optionally a device and a number of
rows. With a device, the server looks rows up with torch. Without one, it returns prepared bytes.
"""

import asyncio
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.peers.rows import DIM, ROW_BYTES, values_of
from hotrows_server._grpc.tuning import tune_process


@functools.cache
def _prepared_reply(request_bytes: int) -> bytes:
    return os.urandom(request_bytes // 8 * ROW_BYTES)


def _over_torch(device: str, rows: int) -> Callable[[bytes], bytes]:
    import torch

    warnings.filterwarnings("ignore", "The given buffer is not writable")
    table, columns = torch.empty(rows, DIM, device=device), torch.arange(DIM, device=device)
    for keys in torch.arange(rows, device=device).split(1 << 18):
        table[keys] = values_of(keys, columns).float()

    def look_up(request: bytes) -> bytes:
        ids = torch.frombuffer(request, dtype=torch.int64).to(device)
        reply: bytes = table.index_select(0, ids).cpu().numpy().tobytes()
        return reply

    return look_up


async def _serve(port: str, answer: Callable[[bytes], bytes]) -> None:
    import grpc

    from hotrows_server._grpc.server import grpc_options

    async def stream(_: object, context: Any) -> None:
        await context.send_initial_metadata(())
        while isinstance(request := await context.read(), bytes):
            await context.write(answer(request))

    handlers: dict[str, Any] = {"Stream": grpc.stream_stream_rpc_method_handler(stream)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Peer", handlers)],
        options=grpc_options(256 << 20, shares_port=True),
    )
    bound = server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print(bound, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # The benchmark closes stdin when it is done.
    await server.stop(0)


def _main(port: str, device: str | None = None, rows: str = "") -> None:
    tune_process()
    import uvloop

    answer = (
        _over_torch(device, int(rows)) if device else lambda request: _prepared_reply(len(request))
    )
    uvloop.run(_serve(port, answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
