"""This module maps each administrative RPC to the method of the Store that implements it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._store import Store


class Method(NamedTuple):
    """An administrative method of the service."""

    op: str
    request_type: Any
    run: Callable[[Store, Any], Any]
    queue: str | None = None  # Those that take turns anyway share one.


METHODS = {
    "CreateTable": Method("create_table", pb.CreateTableRequest, Store.create_table, "tables"),
    "DropTable": Method("drop_table", pb.DropTableRequest, Store.drop_table, "tables"),
    "DropModel": Method("drop_model", pb.DropModelRequest, Store.drop_model, "tables"),
    "Rollback": Method("rollback", pb.RollbackRequest, Store.rollback, "tables"),
    "Snapshot": Method("snapshot", pb.SnapshotRequest, Store.snapshot, "snapshot"),
    "GetTable": Method("get_table", pb.GetTableRequest, Store.get_table),
    "GetModel": Method("get_model", pb.GetModelRequest, Store.get_model),
    "GetStatus": Method("get_status", pb.GetStatusRequest, Store.get_status),
    "ListReleases": Method("list_releases", pb.ListReleasesRequest, Store.list_releases),
    "GetShard": Method("get_shard", pb.GetShardRequest, Store.get_shard),
    "NameCluster": Method("name_cluster", pb.NameClusterRequest, Store.name_cluster, "tables"),
    "FinishSwitches": Method(
        "finish_switches", pb.FinishSwitchesRequest, Store.finish_switches, "tables"
    ),
    "DropSwitches": Method("drop_switches", pb.DropSwitchesRequest, Store.drop_switches, "tables"),
}
