"""Finishes switches that shard 0 has made, and drops those that it never will."""

import contextlib

from hotrows._common.errors import Denied
from hotrows._shards.failures import results_of
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb


async def state_of(client: ShardClient, deadline: float) -> pb.Shard:
    state: pb.Shard = await client.remote.call("GetShard", pb.GetShardRequest(), deadline)
    return state


async def finish_switches(
    client: ShardClient, first: pb.Shard, reach_by: float, deadline: float
) -> pb.Shard:
    """Have a shard make the switches that shard 0 has, in the same order."""
    request = pb.FinishSwitchesRequest(tickets=[each.ticket for each in first.switched])
    state: pb.Shard = await client.remote.call("FinishSwitches", request, deadline, reach_by)
    return state


async def resolve_staged(clients: list[ShardClient], reach_by: float, deadline: float) -> None:
    leader, *others = clients
    # These first: what they have staged was open on shard 0 before it is asked.
    states = results_of(others, await leader.waiter.gather(state_of(c, reach_by) for c in others))
    staged = {c: set(state.staged) for c, state in zip(others, states, strict=True) if state.staged}
    if not staged:
        return
    first = await state_of(leader, reach_by)

    async def resolve_one(client: ShardClient) -> None:
        left = (await finish_switches(client, first, reach_by, deadline)).staged
        if dead := staged[client].intersection(left).difference(first.staged):
            request = pb.DropSwitchesRequest(ids=dead)
            # What a reader leaves does no harm but for its memory.
            with contextlib.suppress(Denied):
                await client.remote.call("DropSwitches", request, deadline, reach_by)

    results_of(list(staged), await leader.waiter.gather(map(resolve_one, staged)))
