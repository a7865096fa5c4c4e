"""This module implements gRPC's health service, based on a small kernel run on the device."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from grpc_health.v1 import health_pb2

from hotrows import NotFound
from hotrows._common.formatting import brief
from hotrows._wire import rpcs
from hotrows_server._grpc.call_guard import Handler, Permission, Route
from hotrows_server._grpc.calls import Call
from hotrows_server._native import Engine
from hotrows_server._service.admin import parse

SERVICE_NAME: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
CHECK, WATCH = f"/{SERVICE_NAME}/Check", f"/{SERVICE_NAME}/Watch"

_SERVICES = "", rpcs.SERVICE_NAME  # The empty name stands for the whole server.
_INTERVAL = 1.0  # Seconds between probes.
# A probe may take this many intervals. A GPU that is merely busy runs it far sooner.
_MAX_INTERVALS = 60


def routes(check: Handler, watch: Handler) -> dict[str, Route]:
    """Return the routes of the two health methods, which need no token."""
    return {CHECK: Route(check, Permission.NONE, False), WATCH: Route(watch, Permission.NONE, True)}


class HealthService:
    """A `HealthService` probes the device, and answers health checks.

    It replaces the servicer of grpcio-health-checking, in which a watcher that does not read its
    stream can block a change of status.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started, self._stopped = asyncio.Event(), asyncio.Event()
        self._passed_at = time.monotonic()

    def serving(self) -> bool:
        """Return whether the server is healthy. It is not if the event loop is stuck.

        This method is safe to call from any thread.
        """
        recent = time.monotonic() - self._passed_at < _MAX_INTERVALS * _INTERVAL
        return recent and self._started.is_set() and not self._stopped.is_set()

    def start(self) -> None:
        self._started.set()

    def stop(self) -> None:
        self._stopped.set()
        self._started.set()

    async def wait_for_failure(self) -> str:
        """Probe the device until it fails, and return the cause."""
        thread = ThreadPoolExecutor(1, "hotrows-probe")
        while True:
            probe = asyncio.get_running_loop().run_in_executor(thread, self._engine.failure)
            # Counting intervals, rather than reading a clock, keeps a suspended process from
            # failing.
            for _ in range(_MAX_INTERVALS):
                if (await asyncio.wait([probe], timeout=_INTERVAL))[0]:
                    break
            else:
                return f"a tiny kernel did not finish in {_MAX_INTERVALS * _INTERVAL:g} seconds"
            if (cause := probe.result()) is not None:
                return cause
            self._passed_at = time.monotonic()
            await asyncio.sleep(_INTERVAL)

    def routes(self) -> dict[str, Route]:
        return routes(self._check, self._watch)

    def _status(self, service: str) -> bytes:
        replies = health_pb2.HealthCheckResponse
        status = replies.SERVING if self.serving() else replies.NOT_SERVING
        if service not in _SERVICES:
            status = replies.SERVICE_UNKNOWN
        reply: bytes = replies(status=status).SerializeToString()
        return reply

    async def _check(self, call: Call) -> bytes:
        service = parse(health_pb2.HealthCheckRequest, await call.receive()).service
        if service not in _SERVICES:
            raise NotFound(f"there is no service {brief(service)}")
        return self._status(service)

    async def _watch(self, call: Call) -> None:
        service = parse(health_pb2.HealthCheckRequest, await call.receive()).service
        await call.send(sent := self._status(service))
        for change in (self._started, self._stopped):
            await change.wait()
            if (status := self._status(service)) != sent:
                await call.send(sent := status)
