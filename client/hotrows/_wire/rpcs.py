"""This module has the table of the service's RPCs, which the SDK and the server share.

The table is built from the proto's descriptor, so it cannot disagree with the proto.
"""

import re
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import MethodOptions

from hotrows.v1 import hotrows_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Hotrows"]
SERVICE_NAME: str = _SERVICE.full_name


class Rpc(NamedTuple):
    """An `Rpc` describes one method of the gRPC service."""

    name: str  # This is the name in the proto, such as "CreateTable".
    label: str  # This is the name in the metrics, such as "create_table".
    path: str  # gRPC routes calls by this, such as "/hotrows.v1.Hotrows/CreateTable".
    request_type: Any
    reply_type: Any
    read_only: bool  # The proto declares that the method has no side effects.
    client_streaming: bool
    server_streaming: bool
    # The SDK never retries a method that has this advice, because a repeat could do harm or fail.
    # If the reply is lost, it raises OutcomeUnknown with the advice.
    advice_if_unanswered: str | None


RPCS: dict[str, Rpc] = {}


def _add(name: str, advice_if_unanswered: str | None = None) -> Rpc:
    method = _SERVICE.methods_by_name[name]
    RPCS[name] = Rpc(
        name,
        re.sub(r"\B(?=[A-Z])", "_", name).lower(),
        f"/{SERVICE_NAME}/{name}",
        getattr(pb, method.input_type.name),
        getattr(pb, method.output_type.name),
        method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS,
        method.client_streaming,
        method.server_streaming,
        advice_if_unanswered,
    )
    return RPCS[name]


_SEE_TABLES = "see tables(), or create a large table again with exist_ok=True and a longer timeout"

READ = _add("Read")
WRITE = _add("Write")
STREAM = _add("Stream")
COMPUTE = _add("Compute")
RUN_MODEL = _add("RunModel")
SEARCH = _add("Search")
SCAN = _add("Scan")
LOAD = _add("Load")
LIST_RELEASES = _add("ListReleases")
ROLLBACK = _add("Rollback", "roll back again, which is safe")
SNAPSHOT = _add("Snapshot")
CREATE_TABLE = _add("CreateTable", _SEE_TABLES)
DROP_TABLE = _add("DropTable", _SEE_TABLES)
GET_TABLE = _add("GetTable")
DROP_MODEL = _add("DropModel", "see models()")
GET_MODEL = _add("GetModel")
GET_STATUS = _add("GetStatus")
GET_METRICS = _add("GetMetrics")
GET_SHARD = _add("GetShard")
NAME_CLUSTER = _add("NameCluster")
CHECK = _add("Check")
FINISH_SWITCHES = _add("FinishSwitches")
DROP_SWITCHES = _add("DropSwitches")

assert list(RPCS) == [method.name for method in _SERVICE.methods], "an RPC has no entry"
