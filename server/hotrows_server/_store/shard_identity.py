"""This module identifies a server as one shard of a cluster."""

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
    """A `ShardIdentity` says which of how many shards a server is, and of which cluster."""

    index: int
    count: int
    cluster: str = ""  # This is empty until `--cluster` or the first client names the cluster.

    @classmethod
    def parse(cls, shard: str | None, cluster: str | None) -> Self | None:
        """Parse `--shard` and `--cluster`. Return None for a server that holds whole tables."""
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
    requested: ShardIdentity | None, found: ShardIdentity | None, directory: object
) -> ShardIdentity | None:
    """Return the identity of a server that opens a used data directory.

    Raise Conflict if the identity that the options ask for contradicts the one found in the
    manifest.
    """
    if str(requested) != str(found):
        holds, option = (found, f"with --{found}") if found else ("whole tables", "without --shard")
        raise Conflict(
            f"data directory {directory} holds {holds}, not {requested or 'whole tables'}; serve "
            f"it {option}, or change the number of shards with `hotrows reshard`"
        )
    if requested is None or found is None:
        return None
    if requested.cluster and found.cluster not in ("", requested.cluster):
        raise Conflict(
            f"data directory {directory} belongs to cluster '{found.cluster}', not "
            f"'{requested.cluster}'; pass that as --cluster, or give this shard its own directory"
        )
    return dataclasses.replace(found, cluster=found.cluster or requested.cluster)
