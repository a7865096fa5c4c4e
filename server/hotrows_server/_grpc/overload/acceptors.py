"""This module accepts new calls from gRPC many at a time.

grpc.aio accepts one call of a method in every four iterations of the event loop. On a busy server,
calls would then wait in gRPC's own queue for up to 30 seconds, when they should be answered or
rejected at once. grpc.aio has no option for this, so this module uses its private functions, after
checking that their signatures have not changed. No other module uses grpcio's private parts, and
pyproject.toml accepts only the releases of grpcio with which this one has been tested.
"""

import asyncio
import importlib
import inspect
import logging
from collections.abc import Coroutine, Mapping
from typing import Any

from hotrows._wire import rpcs

_log = logging.getLogger("hotrows")

# This many calls of a method are accepted at once. With many more, rejecting a flood of calls would
# leave no time to answer any.
_ACCEPTORS, _ACCEPTORS_IF_RARE = 192, 16
_FREQUENT = rpcs.READ.path, rpcs.WRITE.path, rpcs.STREAM.path
_KNOWN_SIGNATURES = {
    "_handle_rpc": "method_name method_resolver interceptors rpc_state loop concurrency_exceeded",
    "_schedule_rpc_coro": "rpc_coro rpc_state loop method_name",
    "_request_registered_call": "method",
}


class CallAcceptors:
    """A `CallAcceptors` runs many tasks for each method, each of which accepts calls."""

    def __init__(self, server: Any, handlers: Mapping[str, Any]) -> None:
        """Register the handlers, before the server starts.

        Each method gets its own queue in gRPC, so health checks do not wait behind other calls.
        """
        self._server = server
        self._handlers = dict(handlers)
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        for path, handler in handlers.items():
            _, service, method = path.split("/")
            server.add_registered_method_handlers(service, {method: handler})

    def start(self) -> None:
        """Start the tasks, after the server has started."""
        try:
            core = importlib.import_module("grpc._cython.cygrpc")
            request = self._server._server._request_registered_call
            for function in (core._handle_rpc, core._schedule_rpc_coro, request):
                parameters = " ".join(inspect.signature(function).parameters)
                if parameters != _KNOWN_SIGNATURES[function.__name__]:
                    raise TypeError(f"{function.__name__} has changed")
            resolver, no_call = core._MethodResolver([], self._handlers), core._RequestCallError
        except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
            _log.warning(
                "with this release of grpcio, calls wait rather than get Overloaded (%s); install "
                "the one in deploy/constraints.txt",
                error,
            )
            return

        async def accept(path: str) -> None:
            loop = asyncio.get_running_loop()
            while not self._stopped:
                try:
                    state = await request(path.encode())
                except no_call:
                    continue
                call = core._handle_rpc(path, resolver, (), state, loop, False)
                self._spawn(core._schedule_rpc_coro(call, state, loop, path))
                del state, call  # Otherwise the task would keep its last call alive until the next.

        for path in self._handlers:
            for _ in range(_ACCEPTORS if path in _FREQUENT else _ACCEPTORS_IF_RARE):
                self._spawn(accept(path))

    def stop(self) -> None:
        """Let the tasks exit. Call this just before the server stops, which wakes them."""
        self._stopped = True

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
