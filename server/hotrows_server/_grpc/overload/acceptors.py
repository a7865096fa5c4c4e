"""Takes new calls from gRPC many at a time.

grpc.aio takes one call of a method in four turns of the event loop. On a busy server, calls would
then wait unseen in gRPC's own queue for up to 30 seconds, where they should be answered or refused
at once. There is no option for this, so it uses grpc.aio's private parts, if they are as it knows
them.
"""

import asyncio
import importlib
import inspect
import logging
from collections.abc import Coroutine, Mapping
from typing import Any

from hotrows._wire import rpcs

_log = logging.getLogger("hotrows")

_core = importlib.import_module("grpc._cython.cygrpc")
# Calls taken at once. With many more, refusing a flood would leave no time to answer any of it.
_ACCEPTORS, _ACCEPTORS_IF_RARE = 192, 16
_FREQUENT = rpcs.READ.path, rpcs.WRITE.path, rpcs.STREAM.path
_KNOWN_SIGNATURES = {
    "_handle_rpc": "method_name method_resolver interceptors rpc_state loop concurrency_exceeded",
    "_schedule_rpc_coro": "rpc_coro rpc_state loop method_name",
    "_request_registered_call": "method",
}


class CallAcceptors:
    def __init__(self, server: Any, handlers: Mapping[str, Any]) -> None:
        """Before the server starts. Each method gets its own queue, so health waits for none."""
        self._server = server
        self._handlers = dict(handlers)
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        for path, handler in handlers.items():
            _, service, method = path.split("/")
            server.add_registered_method_handlers(service, {method: handler})

    def start(self) -> None:
        """Once the server has started."""
        try:
            request = self._server._server._request_registered_call
            for function in (_core._handle_rpc, _core._schedule_rpc_coro, request):
                if (
                    " ".join(inspect.signature(function).parameters)
                    != _KNOWN_SIGNATURES[function.__name__]
                ):
                    raise TypeError(f"{function.__name__} has changed")
            resolver = _core._MethodResolver([], self._handlers)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            _log.warning(
                "with this release of grpcio, calls wait rather than get Overloaded (%s); install "
                "the one in deploy/constraints.txt",
                error,
            )
            return
        for path in self._handlers:
            for _ in range(_ACCEPTORS if path in _FREQUENT else _ACCEPTORS_IF_RARE):
                self._spawn(self._accept(path, request, resolver))

    def stop(self) -> None:
        """Before the server stops, which ends the requests that are open."""
        self._stopped = True

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, path: str, request: Any, resolver: Any) -> None:
        loop = asyncio.get_running_loop()
        while not self._stopped:
            try:
                state = await request(path.encode())
            except _core._RequestCallError:
                continue
            call = _core._handle_rpc(path, resolver, (), state, loop, False)
            self._spawn(_core._schedule_rpc_coro(call, state, loop, path))
            del state, call  # Or each would keep its last call until its next.
