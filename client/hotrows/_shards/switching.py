"""This module resolves the switches that shards have staged and not committed.

Shard 0 decides. The other shards commit the switches that it has committed, and drop those that it
has abandoned.
"""

import contextlib

from hotrows._common.errors import Denied
from hotrows._shards.failures import on_each
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb


async def state_of(client: ShardClient, deadline: float) -> pb.Shard:
    state: pb.Shard = await client.remote.call("GetShard", pb.GetShardRequest(), deadline)
    return state


async def finish_switches(
    client: ShardClient, first: pb.Shard, reach_by: float, deadline: float
) -> pb.Shard:
    """Have a shard commit the switches that shard 0 has committed, in the same order."""
    request = pb.FinishSwitchesRequest(tickets=[each.ticket for each in first.switched])
    state: pb.Shard = await client.remote.call("FinishSwitches", request, deadline, reach_by)
    return state


async def resolve_staged(clients: list[ShardClient], reach_by: float, deadline: float) -> None:
    """Commit or drop each staged switch whose outcome shard 0 has decided."""
    leader, *others = clients
    # Ask shard 0 last. A switch opens there before any other shard stages it. So if shard 0 then
    # reports a staged switch as neither open nor committed, that switch has been abandoned.
    states = await on_each(others, lambda client: state_of(client, reach_by))
    staged = {c: set(state.staged) for c, state in zip(others, states, strict=True) if state.staged}
    if not staged:
        return
    first = await state_of(leader, reach_by)

    async def resolve_one(client: ShardClient) -> None:
        left = (await finish_switches(client, first, reach_by, deadline)).staged
        if dead := staged[client].intersection(left).difference(first.staged):
            request = pb.DropSwitchesRequest(ids=dead)
            # The read token cannot drop a switch. A switch that is left staged only takes memory.
            with contextlib.suppress(Denied):
                await client.remote.call("DropSwitches", request, deadline, reach_by)

    await on_each(list(staged), resolve_one)
