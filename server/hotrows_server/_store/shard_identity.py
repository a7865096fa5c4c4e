"""A server's place among the shards of a cluster."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

from hotrows import Conflict, InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.shard_rules import MAX_SHARDS
from hotrows_server._native import check_name


@dataclass(frozen=True)
class ShardIdentity:
    index: int
    count: int
    cluster: str = ""  # Until the first client names it.

    @classmethod
    def parse(cls, shard: str | None, cluster: str | None) -> Self | None:
        """Return None for a server with whole tables."""
        if cluster is not None:
            check_name(cluster, "cluster")
        if shard is None:
            if cluster is not None:
                raise InvalidRequest("--cluster needs --shard")
            return None
        match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", shard)
        if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise InvalidRequest(
                f"--shard must be I/N, with I from 0 to N - 1 and N up to {MAX_SHARDS}, "
                f"such as 0/3, not {brief(shard)}"
            )
        return cls(int(match[1]), int(match[2]), cluster or "") if int(match[2]) > 1 else None

    def __str__(self) -> str:
        return f"shard {self.index}/{self.count}"


def reconcile_identity(
    asked: ShardIdentity | None, found: ShardIdentity | None, directory: object
) -> ShardIdentity | None:
    """Return the place of a server on a directory that has been used, or raise Conflict."""
    if str(asked) != str(found):
        holds, option = (found, f"with --{found}") if found else ("whole tables", "without --shard")
        raise Conflict(
            f"data directory {directory} holds {holds}, not {asked or 'whole tables'}; serve it "
            f"{option}, or change the number of shards with `hotrows reshard`"
        )
    if asked is None or found is None:
        return None
    if asked.cluster and found.cluster not in ("", asked.cluster):
        raise Conflict(
            f"data directory {directory} belongs to cluster '{found.cluster}', not "
            f"'{asked.cluster}'; pass that as --cluster, or give this shard its own directory"
        )
    return dataclasses.replace(found, cluster=found.cluster or asked.cluster)
