"""Finishes switches that shard 0 has made, and drops those that it never will."""

import contextlib

from hotrows._common.errors import Denied
from hotrows._shards.failures import results_of
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb


async def state_of(member: ShardClient, deadline: float) -> pb.Shard:
    state: pb.Shard = await member.call("GetShard", pb.GetShardRequest(), deadline)
    return state


async def follow(
    member: ShardClient, first: pb.Shard, reach_by: float, deadline: float
) -> pb.Shard:
    """Have a shard make the switches that shard 0 has, in the same order."""
    request = pb.FinishSwitchesRequest(tickets=[each.ticket for each in first.switched])
    state: pb.Shard = await member.call("FinishSwitches", request, deadline, reach_by)
    return state


async def settle(members: list[ShardClient], reach_by: float, deadline: float) -> None:
    leader, *others = members
    # These first: what they have staged was open on shard 0 before it is asked.
    states = results_of(others, await leader.at_once(state_of(m, reach_by) for m in others))
    staged = {m: set(state.staged) for m, state in zip(others, states, strict=True) if state.staged}
    if not staged:
        return
    first = await state_of(leader, reach_by)

    async def settle_one(member: ShardClient) -> None:
        left = (await follow(member, first, reach_by, deadline)).staged
        if dead := staged[member].intersection(left).difference(first.staged):
            request = pb.DropSwitchesRequest(ids=dead)
            # What a reader leaves does no harm but for its memory.
            with contextlib.suppress(Denied):
                await member.call("DropSwitches", request, deadline, reach_by)

    results_of(list(staged), await leader.at_once(map(settle_one, staged)))
