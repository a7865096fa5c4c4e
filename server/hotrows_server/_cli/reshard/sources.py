"""This module checks that a reshard's source directories form one complete cluster."""

from collections.abc import Sequence

from hotrows import Conflict, InvalidRequest
from hotrows._common.shard_rules import format_shards, switch_id
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.manifest import Manifest
from hotrows_server._store.shard_identity import ShardIdentity

_UNSHARDED = ShardIdentity(0, 1)


def manifest_of(directory: Directory) -> Manifest:
    if directory.initial_manifest is None:
        raise InvalidRequest(f"{directory} is no data directory of hotrows: it has no manifest")
    return directory.initial_manifest


def _identity(directory: Directory) -> ShardIdentity:
    return manifest_of(directory).shard or _UNSHARDED


def _describe(directory: Directory) -> str:
    if (identity := _identity(directory)) is _UNSHARDED:
        return f"{directory} holds whole tables"
    return f"{directory} holds {identity} of cluster '{identity.cluster}'"


def _contents(manifest: Manifest) -> dict[str, int | None]:
    """Return the stamps that all shards must agree on, keyed by a description for errors."""
    stamps: dict[str, int | None] = {
        f"table '{name}'": saved.stamp for name, saved in manifest.tables.items()
    }
    for name, before in manifest.previous.items():
        stamps[f"what a rollback would make of table '{name}'"] = before.stamp if before else None
    return stamps


def ordered_shards(directories: Sequence[Directory]) -> list[Directory]:
    """Return the directories in the order of their shards, or raise if they are inconsistent."""
    first, *others = ordered = sorted(directories, key=lambda each: _identity(each).index)
    count = _identity(first).count
    for before, each in zip(ordered, others, strict=False):
        a, b = _identity(before), _identity(each)
        if (a.count, a.cluster) != (b.count, b.cluster) or a == b:
            raise InvalidRequest(
                f"these are not one cluster: {_describe(before)}, and {_describe(each)}"
            )
    if missing := set(range(count)) - {_identity(each).index for each in ordered}:
        raise InvalidRequest(
            f"the cluster has {count} shards, and the directories lack {format_shards(missing)}"
        )
    made = {str(switch_id(bytes.fromhex(each.ticket))) for each in manifest_of(first).switched}
    expected = _contents(manifest_of(first))
    for each in others:
        if made & manifest_of(each).staged.keys():
            raise Conflict(
                f"{each} has yet to finish a switch that shard 0 has made; start the shards, run "
                "`hotrows status` on them, and stop them again"
            )
        if different := expected.items() ^ _contents(manifest_of(each)).items():
            raise Conflict(
                f"{first} and {each} differ in {min(what for what, _ in different)}; start the "
                "shards, and load or drop it"
            )
    return ordered
