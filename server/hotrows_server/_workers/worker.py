"""This module is the main program of a worker process.

Its standard input is a socket to the owner, which sends it a pickled `WorkerConfig`.
"""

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
from hotrows_server._grpc.handlers.data import DataHandlers
from hotrows_server._grpc.overload.slow_clients import QueueInfo, SlowClientMonitor
from hotrows_server._grpc.server import FLUSH_SECONDS, EngineInfo, GrpcServer, stop_on_signals
from hotrows_server._grpc.tuning import tune_process
from hotrows_server._logs import logging_as
from hotrows_server._workers.forward import GrpcForwarder
from hotrows_server._workers.relay import LaneRelay
from hotrows_server._workers.shared_state import LISTENING, SharedState, WorkerConfig

_PR_SET_PDEATHSIG = 1
_OWNER_FD = 0


async def _send_heartbeats(shared: SharedState, worker: int) -> None:
    while True:
        shared.heartbeat(worker)
        await asyncio.sleep(1)


async def _serve(config: WorkerConfig) -> None:
    options, shared = config.options, SharedState(config.shared_fd)
    counters, stop = shared.counters(config.number), stop_on_signals()
    access = options.listener.access
    connections = Connections(options.max_streams, counters.set_streams)
    engine = EngineInfo(config.max_message_bytes, config.shards, shared.epoch, shared.ready)
    server = GrpcServer(options, access, connections, counters, engine, shares_port=True)
    try:
        address = options.listener.bind(server.aio)
    except Error as error:
        os.write(_OWNER_FD, str(error).encode(errors="replace"))
        return
    forwarder = GrpcForwarder(config.owner, server.drain)
    data = DataHandlers(LaneRelay(config, counters).run, server, config.lane)
    handlers = forwarder.handlers() | data.handlers()
    await server.start(routes.all_routes(handlers, forwarder.health_routes()))
    os.write(_OWNER_FD, LISTENING)

    queue = QueueInfo(config.queue_limit, shared.queue_load, lambda: 0)
    monitor = SlowClientMonitor(connections, queue, counters, address.port, options.send_seconds)
    async with asyncio.TaskGroup() as background:
        loops = monitor.run(), _send_heartbeats(shared, config.number)
        tasks = [background.create_task(each) for each in loops]
        await stop.wait()
        for task in tasks:
            task.cancel()
    await server.stop(options.drain_seconds)
    # Calls that were cut off end a moment later, and gRPC logs an error if one outlives the loop.
    await flush(connections.calls, FLUSH_SECONDS)
    await forwarder.close()


def _main() -> None:
    # The kernel kills the worker when the owner dies, even if the worker is stuck or the owner was
    # killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        config: WorkerConfig = pickle.load(sys.stdin.buffer)
    except (EOFError, OSError, pickle.UnpicklingError):
        return
    if os.getppid() != config.owner.pid:  # The owner died before the call of prctl.
        return
    with logging_as(config.options.log_format):
        tune_process()
        uvloop.run(_serve(config))


if __name__ == "__main__":
    _main()
