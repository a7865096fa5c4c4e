"""A worker's life. Its standard input is a socket to the owner, which sends it a Brief."""

import asyncio
import ctypes
import os
import pickle
import signal
import sys

import uvloop

from hotrows import Error
from hotrows_server._grpc import routes
from hotrows_server._grpc.connections import Connections
from hotrows_server._grpc.drain import flush
from hotrows_server._grpc.handlers.rows import RowHandlers, stream_headers
from hotrows_server._grpc.overload.slow_clients import Queue, SlowClientMonitor
from hotrows_server._grpc.server import FLUSH_SECONDS, GrpcServer, grpc_options, stop_on_signals
from hotrows_server._grpc.tuning import tune_process
from hotrows_server._logs import logging_as
from hotrows_server._workers.forward import Forwarder
from hotrows_server._workers.relay import Relay
from hotrows_server._workers.shared_state import LISTENING, SharedState, WorkerConfig

_PR_SET_PDEATHSIG = 1
_OWNER = 0


async def _beat(board: SharedState, worker: int) -> None:
    while True:
        board.beat(worker)
        await asyncio.sleep(1)


async def _serve(brief: WorkerConfig) -> None:
    options, board = brief.options, SharedState(brief.board_fd)
    tally, stop = board.tally(brief.number), stop_on_signals()
    front = GrpcServer(
        options.listener.access,
        Connections(options.max_streams, tally.set_streams),
        tally,
        board.ready,
        lambda: options.instance(board.epoch()),
        grpc_options(brief.max_message_bytes, shares_port=True),
    )
    try:
        address = options.listener.bind(front.server)
    except Error as error:
        os.write(_OWNER, str(error).encode(errors="replace"))
        return
    forwarder = Forwarder(brief.owner, front.drain)
    rows = RowHandlers(
        Relay(brief, tally).run,
        forwarder.run_model,
        front.drain,
        front.failures,
        lambda: stream_headers(brief.max_message_bytes, board.epoch(), brief.shards),
        front.instance,
        brief.lane,
    )
    handlers = forwarder.handlers() | rows.handlers()
    await front.start(routes.all_routes(handlers, forwarder.health_routes()))
    os.write(_OWNER, LISTENING)

    queue = Queue(brief.queue_limit, board.queue_load, lambda: 0)
    warden = SlowClientMonitor(front.connections, queue, tally, address.port, options.send_seconds)
    async with asyncio.TaskGroup() as chores:
        tasks = [chores.create_task(each) for each in (warden.run(), _beat(board, brief.number))]
        await stop.wait()
        for task in tasks:
            task.cancel()
    await front.stop(options.drain_seconds)
    # Calls that were cut off end a moment later. gRPC logs an error for any that outlives the loop.
    await flush(front.connections.calls, FLUSH_SECONDS)
    await forwarder.close()


def _main() -> None:
    # The kernel's doing, so it holds for a worker that is stuck, and an owner that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        brief: WorkerConfig = pickle.load(sys.stdin.buffer)
    except (EOFError, OSError, pickle.UnpicklingError):
        return
    if os.getppid() != brief.owner.pid:  # It went before the kernel was asked.
        return
    with logging_as(brief.options.log_format):
        tune_process()
        uvloop.run(_serve(brief))


if __name__ == "__main__":
    _main()
