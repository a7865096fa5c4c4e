"""This module builds the server's routes: the handler and the required permission of each RPC."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from grpc_reflection.v1alpha import reflection, reflection_pb2

from hotrows._wire import rpcs
from hotrows_server._grpc import health
from hotrows_server._grpc.call_guard import Handler, Permission, Route
from hotrows_server._grpc.calls import Call
from hotrows_server._service.admin import parse

# An RPC that can change something needs write permission, except for these two. The handler of
# Stream checks each request, and FinishSwitches takes a ticket that only a writer can create.
_OPEN_TO_READERS = rpcs.STREAM, rpcs.FINISH_SWITCHES


def all_routes(
    handlers: Mapping[str, Handler], health_routes: Mapping[str, Route]
) -> dict[str, Route]:
    """Return the routes by path, given a handler for the name of each of the service's RPCs."""
    routes = {}
    for rpc in rpcs.RPCS.values():
        reads = rpc.read_only or rpc in _OPEN_TO_READERS
        permission = Permission.READ if reads else Permission.WRITE
        routes[rpc.path] = Route(handlers[rpc.name], permission, rpc.server_streaming)
    return {**routes, **_reflection_routes(), **health_routes}


def _reflection_routes() -> dict[str, Route]:
    services = [rpcs.SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    servicer = reflection.aio.ReflectionServicer(services)

    async def requests(call: Call) -> AsyncIterator[Any]:
        while (message := await call.receive()) is not None:
            yield parse(reflection_pb2.ServerReflectionRequest, message)

    async def reflect(call: Call) -> None:
        async for reply in servicer.ServerReflectionInfo(requests(call), call.context):
            await call.send(reply.SerializeToString())

    return {
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": Route(reflect, Permission.READ, True)
    }
