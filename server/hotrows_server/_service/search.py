"""A search by an engine in the caller's own process."""

import sys
from typing import Any

import numpy as np

from hotrows._common.planning.plan import POOL, Plan
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.array_references import describe
from hotrows_server._native import Engine


def search(engine: Engine, gpu: int | None, plan: SearchPlan, seconds: float) -> SearchResult:
    """Queries that come from arrays on the GPU have their results there too."""
    reads, array = ([plan.queries], None) if type(plan.queries) is Plan else ([], plan.queries)
    # The keys to leave out are a bag for each query, so the engine takes them as it does a pool.
    described, on_gpu = describe(
        [Plan(POOL, plan.table, plan.exclude, array, plan.lengths), *reads]
    )
    if on_gpu:
        gpu_arrays.wait_for_caller(gpu)
    keys, scores, counts, version = engine.search(described, plan.k, plan.metric, seconds)
    if isinstance(keys, list):
        keys = np.array(keys, object).reshape(scores.shape)
    arrays: list[Any] = [keys, scores, counts]
    if on_gpu:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(gpu):
            arrays = [each if each.dtype == object else cupy.asarray(each) for each in arrays]
    return SearchResult(arrays[0], arrays[1], arrays[2], version)
