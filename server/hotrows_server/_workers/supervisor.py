"""This module starts the owner's workers, replaces those that die or hang, and stops them."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
from typing import Any, NoReturn

from hotrows import Unavailable
from hotrows_server._grpc.addresses import Address
from hotrows_server._grpc.auth import Access
from hotrows_server._grpc.lanes import LaneListener, LaneOffers
from hotrows_server._grpc.options import ServerOptions
from hotrows_server._grpc.server import FLUSH_SECONDS
from hotrows_server._metrics import Metrics
from hotrows_server._native import Engine
from hotrows_server._workers.shared_state import LISTENING, OwnerInfo, SharedState, WorkerConfig

_log = logging.getLogger("hotrows")

_START_SECONDS = 120.0
_MIN_RESTART_SECONDS = 1.0  # This limits how fast a worker that keeps dying is restarted.
_POLL_SECONDS = 0.5  # This is as often as a SlowClientMonitor reads the queue's load.
# A worker is killed after this many polls without a heartbeat. Counting polls, rather than reading
# a clock, keeps a server that was suspended from killing its workers.
_MAX_MISSED_HEARTBEATS = 120


def _describe_exit(status: int) -> str:
    return f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with {status}"


class _Worker:
    """A `_Worker` is the owner's handle on one worker process."""

    def __init__(self, config: WorkerConfig) -> None:
        self.started = time.monotonic()
        self.listening = False
        self._heartbeats = self._missed = 0
        self._config = config
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # The event loop's subprocess API would fork, which is unsafe with a GPU and gRPC's
            # threads.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotrows_server._workers.worker"],
                stdin=theirs.fileno(),
                pass_fds=[config.shared_fd],
                env=os.environ | {"OMP_NUM_THREADS": "1"},  # NumPy's threads would be unused.
                # Only the owner gets Ctrl-C, and it then stops the workers.
                start_new_session=True,
            )

    async def wait_until_listening(self) -> None:
        """Send the worker its settings, and raise `Unavailable` if it does not start to listen."""
        loop, message = asyncio.get_running_loop(), b""
        with contextlib.suppress(OSError):  # This includes TimeoutError.
            async with asyncio.timeout(_START_SECONDS):
                await loop.sock_sendall(self._socket, pickle.dumps(self._config))
                message = await loop.sock_recv(self._socket, 4096)
        if message != LISTENING:
            self.process.kill()
            why = message.decode(errors="replace") or f"it {await self.wait_for_exit()}"
            raise Unavailable(f"a worker could not start: {why}")
        self.listening = True

    def check_heartbeat(self, heartbeats: int) -> None:
        """Kill the worker if it is stuck, since it would still get its share of new connections."""
        self._missed = self._missed + 1 if self.listening and heartbeats == self._heartbeats else 0
        self._heartbeats = heartbeats
        if self._missed == _MAX_MISSED_HEARTBEATS:
            _log.error("worker %d has stopped answering", self.process.pid)
            self.process.kill()

    async def wait_for_exit(self) -> str:
        with contextlib.suppress(OSError):
            while await asyncio.get_running_loop().sock_recv(self._socket, 4096):
                pass
        self.listening = False
        while (status := self.process.poll()) is None:
            await asyncio.sleep(0.005)
        self._socket.close()
        return _describe_exit(status)


class WorkerSupervisor:
    """A `WorkerSupervisor` keeps the configured number of worker processes running."""

    def __init__(self, engine: Engine, options: ServerOptions, metrics: Metrics) -> None:
        self._engine, self._options, self._metrics = engine, options, metrics
        self._owner = OwnerInfo(
            os.getpid(), f"hotrows-{secrets.token_hex(8)}", secrets.token_hex(16)
        )
        self._shared = SharedState.create(options.workers)
        self._counters = [self._shared.counters(number) for number in range(options.workers)]
        metrics.requests.counters += self._counters
        self._configs: list[WorkerConfig] = []
        self._workers: list[_Worker] = []
        # The owner's gRPC server accepts only the workers' key. Workers check the clients' tokens.
        self.access = Access(self._owner.key, None, options.listener.access.read_only)

    @property
    def up(self) -> int:
        return sum(worker.listening for worker in self._workers)

    def bind(self, server: Any) -> Address:
        """Make the owner's gRPC server listen for workers. Return the address for clients."""
        self._port = SharedPort(self._options.listener.address)
        server.add_insecure_port(self._owner.grpc_address)
        return self._port.address

    async def start(self, lanes: LaneListener, lane: LaneOffers | str) -> None:
        """Start the workers, and return once all of them are listening."""
        engine, options, owner = self._engine, self._options, self._owner
        lanes.open_to_workers(owner.lane_address, owner.key)
        listener = dataclasses.replace(options.listener, address=self._port.address)
        options = dataclasses.replace(options, listener=listener)
        limits = engine.max_message_bytes, engine.queue_limit, engine.shard[1]
        self._configs = [
            WorkerConfig(number, options, owner, self._shared.fd, lane, *limits)
            for number in range(options.workers)
        ]
        self._workers = [_Worker(config) for config in self._configs]
        await asyncio.gather(*(worker.wait_until_listening() for worker in self._workers))
        pids = ", ".join(str(worker.process.pid) for worker in self._workers)
        _log.info("%d workers take gRPC calls: processes %s", options.workers, pids)

    def mark_ready(self) -> None:
        """Tell the workers that the tables have been recovered."""
        self._shared.mark_ready(self._engine.epoch)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            for number in range(len(self._workers)):
                tasks.create_task(self._supervise(number))
            while True:
                self._shared.set_queue_load(self._engine.queue_load)
                for number, worker in enumerate(self._workers):
                    worker.check_heartbeat(self._shared.heartbeats(number))
                await asyncio.sleep(_POLL_SECONDS)

    async def _supervise(self, number: int) -> NoReturn:
        while True:
            worker = self._workers[number]
            how = await worker.wait_for_exit()
            self._counters[number].set_streams(0)
            self._metrics.count_worker_death()
            _log.error("worker %d %s; starting another", worker.process.pid, how)
            await self._replace(number, worker.started)

    async def _replace(self, number: int, last_start: float) -> None:
        while True:
            await asyncio.sleep(last_start + _MIN_RESTART_SECONDS - time.monotonic())
            last_start = time.monotonic()
            try:
                self._workers[number] = worker = _Worker(self._configs[number])
                await worker.wait_until_listening()
            except (OSError, Unavailable) as error:
                _log.error("%s; trying again", error)
            else:
                return _log.info("worker %d is listening", worker.process.pid)

    async def stop(self, seconds: float) -> None:
        """Stop the workers. Cancel `run` first, or it would replace them.

        Each worker drains its own calls, while the owner continues to answer it.
        """
        for worker in self._workers:
            worker.process.terminate()
        until = time.monotonic() + seconds + 3 * FLUSH_SECONDS
        for worker in self._workers:
            while worker.process.poll() is None:
                if time.monotonic() > until:
                    worker.process.kill()
                await asyncio.sleep(0.005)
            worker.listening = False


def _reusable_socket(family: socket.AddressFamily) -> socket.socket:
    shared = socket.socket(family)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        shared.setsockopt(socket.SOL_SOCKET, option, 1)
    return shared


class SharedPort:
    """A `SharedPort` reserves the workers' port with a socket that is bound but never listens.

    The port therefore stays in use even while no worker is running. Only a socket with SO_REUSEPORT
    can share it, and every hotrows server first tests its port with a socket that lacks the option.
    """

    def __init__(self, address: Address) -> None:
        family, target = address.require_free("--listen")
        self._holder = _reusable_socket(family)
        try:
            # SO_REUSEADDR lets this bind succeed despite an earlier server's closing connections.
            # It is then cleared, because it would let other sockets bind too. Linux acts as if it
            # were still set until some socket has listened on the port, so a temporary socket does
            # that.
            self._holder.bind(target)
            self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            with _reusable_socket(family) as temporary:
                temporary.bind(self._holder.getsockname())
                temporary.listen()
        except OSError as error:
            raise address.listen_error("--listen", error) from None
        self.address = address._replace(port=self._holder.getsockname()[1])
