"""A request and its reply as one batch of gRPC's core.

Its Python API makes them two, and each ends in a chain of threads waking one another, which is most
of a small call's time. These parts of grpcio are private, so they are used only if they are as
expected. A test tells when they no longer are.
"""

import importlib
import inspect
from typing import Any

core: Any = importlib.import_module("grpc._cython.cygrpc")


def round_trip(request: bytes) -> tuple[Any, Any]:
    return core.SendMessageOperation(request, 0), core.ReceiveMessageOperation(0)


def _takes(owner: Any, name: str, parameters: str) -> bool:
    try:
        round_trip(b"")[1].message()
        return " ".join(inspect.signature(getattr(owner, name)).parameters) == parameters
    except (AttributeError, TypeError, ValueError):
        return False


ON_A_LOOP = _takes(core, "execute_batch", "grpc_call_wrapper operations loop")
ON_A_THREAD = _takes(
    getattr(core, "SegregatedCall", None), "operate", "self operations tag"
) and _takes(
    core.Channel,
    "segregated_call",
    "self flags method host deadline metadata credentials operationses_and_tags context "
    "registered_call_handle",
)
