"""This module runs a search on all shards, and selects the top k of their results."""

import numpy as np

from hotrows._common.planning.plan import LOOKUP, Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._shards import reads
from hotrows._shards.failures import is_stale, results_of
from hotrows._shards.layouts import Layouts, StaleLayout
from hotrows._shards.shard_client import ShardClient
from hotrows.v1 import hotrows_pb2 as pb


def _merge(found: list[SearchResult], k: int, lowest_first: bool) -> SearchResult:
    keys = np.concatenate([each.keys for each in found], -1)
    scores = np.concatenate([each.scores for each in found], -1)
    # Only the padding after a query's hits has infinite scores, so it sorts last.
    order = np.lexsort((keys, scores if lowest_first else -scores))[..., :k]
    counts = np.asarray(np.minimum(np.sum([each.counts for each in found], 0), k))
    version = tuple(each.version for each in found if isinstance(each.version, int))
    keys, scores = (np.take_along_axis(each, order, -1) for each in (keys, scores))
    return SearchResult(keys, scores, counts, version)


async def search(
    clients: list[ShardClient], plan: SearchPlan, layouts: Layouts, deadline: float
) -> SearchResult:
    if isinstance(queries := plan.queries, Plan):
        ops = [queries]
        if queries.table != plan.table:  # Touch both tables, so that they come from one release.
            ops.append(Plan(LOOKUP, plan.table, np.empty(0, np.int64)))
        queries = (await reads.read(clients, ops, layouts, deadline))[0].rows
    plan = plan._replace(queries=queries, stamp=layouts[plan.table].stamp)
    outcomes = await clients[0].waiter.gather(
        client.remote.search(plan, deadline) for client in clients
    )
    if any(map(is_stale, outcomes)):
        raise StaleLayout
    found = results_of(clients, outcomes)
    return await clients[0].waiter.offload(_merge, found, plan.k, plan.metric == pb.METRIC_L2)
