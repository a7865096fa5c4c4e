"""This module asks servers which shards they are, and checks that they form one cluster."""

import hashlib
import ipaddress
import time
from collections.abc import Sequence
from typing import NamedTuple

from hotrows._common.errors import Error, InvalidRequest, Reason, Unavailable
from hotrows._common.shard_rules import AUTO_CLUSTER_PREFIX, format_shards
from hotrows._transport.endpoint import Endpoint, host_and_port
from hotrows._transport.policy import ConnectionPolicy
from hotrows._transport.remote import Remote
from hotrows._wire.grpc_calls import resolve
from hotrows.v1 import hotrows_pb2 as pb

_PROBE_SECONDS = 2.0

NAMING_ADVICE = "start every shard of a cluster with the same --cluster NAME"


class Probe(NamedTuple):
    """A `Probe` is the shard identity that the server at an endpoint reported."""

    endpoint: Endpoint
    shard: pb.Shard


def resolve_endpoints(endpoint: Endpoint) -> list[Endpoint] | None:
    """Return the servers behind a DNS name, or None if it can mean only one. This blocks."""
    if (parsed := host_and_port(endpoint.address)) is None:
        return None
    host, port = parsed
    try:
        ipaddress.ip_address(host)
        return None
    except ValueError:
        pass
    try:
        ips = {target[0] for _, target in resolve(host, port)}
    except (OSError, UnicodeError, OverflowError) as error:
        raise Unavailable(f"cannot resolve {endpoint.address}: {error}") from None
    if ips <= {"127.0.0.1", "::1"}:
        return None
    hosts = (f"[{ip}]" if ":" in ip else ip for ip in sorted(ips))
    return [endpoint.at(f"{each}:{port}", f"{host}:{port}") for each in hosts]


async def probe(
    endpoint: Endpoint, blocking: bool, deadline: float, name: str | None = None
) -> Probe:
    """Ask a server for its shard identity, with no retry. A `name` also names its cluster."""
    no_lanes = endpoint.at(endpoint.address, endpoint.authority, lanes=False)
    server = Remote(no_lanes, blocking, ConnectionPolicy(retries=False))
    reach_by = min(deadline, time.monotonic() + _PROBE_SECONDS)
    try:
        if name is None:
            shard = await server.call("GetShard", pb.GetShardRequest(), reach_by)
        else:
            request = pb.NameClusterRequest(cluster=name)
            shard = await server.call("NameCluster", request, deadline, reach_by)
        return Probe(endpoint, shard)
    finally:
        await server.close()


def automatic_name(shards: Sequence[Probe]) -> str:
    """Derive a name from the shards' epochs, so that clients that race choose the same name."""
    epochs = b"".join(each.shard.epoch.to_bytes(8, "little") for each in shards)
    return f"{AUTO_CLUSTER_PREFIX}{hashlib.sha256(epochs).hexdigest()[:12]}"


def describe_identity(shard: pb.Shard) -> str:
    if shard.count == 1:
        return "a server with whole tables"
    cluster = f"cluster '{shard.cluster}'" if shard.cluster else "a cluster with no name yet"
    return f"shard {shard.index}/{shard.count} of {cluster}"


def _mixed_error(one: Probe, other: Probe, advice: str = "") -> Error:
    return InvalidRequest(
        f"these servers are not one cluster: {one.endpoint.address} is "
        f"{describe_identity(one.shard)}, and {other.endpoint.address} is "
        f"{describe_identity(other.shard)}{advice}"
    )


def complete_cluster(found: Sequence[Probe], given: str) -> list[Probe]:
    """Return one cluster's shards in order, or raise InvalidRequest."""
    reference = max(found, key=lambda each: bool(each.shard.cluster))
    count, cluster = reference.shard.count, reference.shard.cluster
    by_index: dict[int, Probe] = {}
    for each in found:
        shard = each.shard
        if shard.count != count or shard.cluster not in ("", cluster):
            raise _mixed_error(reference, each)
        # A name may lead to one server by two addresses.
        if (rival := by_index.setdefault(shard.index, each)).shard.epoch != shard.epoch:
            raise _mixed_error(
                rival, each, "; to split tables, start each with its own --shard I/N"
            )
    if missing := set(range(count)) - set(by_index):
        raise InvalidRequest(
            f"{given} leads to {format_shards(by_index)} of {count}, and not to "
            f"{format_shards(missing)}",
            advice="give a list of all their addresses, or a name that resolves to all",
            reason=Reason.SHARDS_MISSING,
        )
    shards = [by_index[index] for index in range(count)]
    unnamed = next((each for each in shards if not each.shard.cluster), None)
    if cluster and unnamed and cluster != automatic_name(shards):
        raise _mixed_error(
            reference, unnamed, f"; if it is to take a lost one's place, {NAMING_ADVICE}"
        )
    return shards
