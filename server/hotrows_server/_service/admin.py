"""This module maps each administrative RPC to the method of the Store that implements it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._store import Store


class AdminMethod(NamedTuple):
    """An administrative method of the service."""

    op: str
    request_type: Any
    run: Callable[[Store, Any], Any]
    queue: str | None = None  # Those that take turns anyway share one.


METHODS = {
    "CreateTable": AdminMethod("create_table", pb.CreateTableRequest, Store.create_table, "tables"),
    "DropTable": AdminMethod("drop_table", pb.DropTableRequest, Store.drop_table, "tables"),
    "DropModel": AdminMethod("drop_model", pb.DropModelRequest, Store.drop_model, "tables"),
    "Rollback": AdminMethod("rollback", pb.RollbackRequest, Store.rollback, "tables"),
    "Snapshot": AdminMethod("snapshot", pb.SnapshotRequest, Store.snapshot, "snapshot"),
    "GetTable": AdminMethod("get_table", pb.GetTableRequest, Store.get_table),
    "GetModel": AdminMethod("get_model", pb.GetModelRequest, Store.get_model),
    "GetStatus": AdminMethod("get_status", pb.GetStatusRequest, Store.get_status),
    "ListReleases": AdminMethod("list_releases", pb.ListReleasesRequest, Store.list_releases),
    "GetShard": AdminMethod("get_shard", pb.GetShardRequest, Store.get_shard),
    "NameCluster": AdminMethod("name_cluster", pb.NameClusterRequest, Store.name_cluster, "tables"),
    "FinishSwitches": AdminMethod(
        "finish_switches", pb.FinishSwitchesRequest, Store.finish_switches, "tables"
    ),
    "DropSwitches": AdminMethod(
        "drop_switches", pb.DropSwitchesRequest, Store.drop_switches, "tables"
    ),
}
