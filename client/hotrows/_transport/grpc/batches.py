"""This module gives access to gRPC's core, to send a request and get its reply in one batch.

The public Python API uses two batches. Each ends with a chain of threads waking one another, which
takes most of a small call's time. The core is private to grpcio, so the SDK uses it only if its
signatures are as expected. A test fails when they change.
"""

import importlib
import inspect
from typing import Any

core: Any = importlib.import_module("grpc._cython.cygrpc")


def round_trip(request: bytes) -> tuple[Any, Any]:
    return core.SendMessageOperation(request, 0), core.ReceiveMessageOperation(0)


def _takes(owner: Any, name: str, parameters: str) -> bool:
    """Return whether a function of the core exists and has exactly these parameters."""
    try:
        round_trip(b"")[1].message()
        return " ".join(inspect.signature(getattr(owner, name)).parameters) == parameters
    except (AttributeError, TypeError, ValueError):
        return False


# These say whether an asyncio client and a blocking client can use the core.
ON_A_LOOP = _takes(core, "execute_batch", "grpc_call_wrapper operations loop")
ON_A_THREAD = _takes(
    getattr(core, "SegregatedCall", None), "operate", "self operations tag"
) and _takes(
    core.Channel,
    "segregated_call",
    "self flags method host deadline metadata credentials operationses_and_tags context "
    "registered_call_handle",
)
