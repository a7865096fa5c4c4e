"""What each RPC needs of its caller."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from google.protobuf.descriptor_pb2 import MethodOptions
from grpc_reflection.v1alpha import reflection, reflection_pb2

from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._grpc import health
from hotrows_server._grpc.call_guard import Handler, Permission, Route, parse
from hotrows_server._grpc.calls import Call

SERVICE = pb.DESCRIPTOR.services_by_name["Hotrows"]


def path_of(method: Any) -> str:
    return f"/{SERVICE.full_name}/{method.name}"


def all_routes(handlers: Mapping[str, Handler], checks: Mapping[str, Route]) -> dict[str, Route]:
    services = [SERVICE.full_name, health.SERVICE_NAME]
    return {**_service_routes(handlers), **_reflection_routes(services), **checks}


def _service_routes(handlers: Mapping[str, Handler]) -> dict[str, Route]:
    """An RPC needs the right to write unless the contract says that it changes nothing."""
    routes = {}
    for method in SERVICE.methods:
        reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        # A stream's handler looks at each of its requests, and a switch needs its ticket.
        permission = (
            Permission.READ
            if reads or method.name in ("Stream", "FinishSwitches")
            else Permission.WRITE
        )
        routes[path_of(method)] = Route(handlers[method.name], permission, method.server_streaming)
    return routes


def _reflection_routes(services: Sequence[str]) -> dict[str, Route]:
    servicer = reflection.aio.ReflectionServicer([*services, reflection.SERVICE_NAME])

    async def requests(call: Call) -> AsyncIterator[Any]:
        while (message := await call.receive()) is not None:
            yield parse(reflection_pb2.ServerReflectionRequest, message)

    async def reflect(call: Call) -> None:
        async for reply in servicer.ServerReflectionInfo(requests(call), call.context):
            await call.send(reply.SerializeToString())

    return {
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": Route(reflect, Permission.READ, True)
    }
