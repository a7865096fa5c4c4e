"""This module reads, writes and searches rows for a caller whose arrays are in this process.

The engine takes the arrays by address. Each function blocks, and makes one attempt: call it
through `retry_if_stale`.
"""

import functools
import sys
from typing import Any

import numpy as np

from hotrows import ReadResult
from hotrows._common.arrays import to_host
from hotrows._common.dtypes import FLOATS
from hotrows._common.planning.plan import POOL, Plan, check_out_shape, row_axes
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.strings import Strings
from hotrows._wire import requests
from hotrows._wire.protocol import is_named
from hotrows_server._engine import gpu_arrays
from hotrows_server._engine.array_references import address_of, describe
from hotrows_server._native import Engine
from hotrows_server._service.retry import seconds_until
from hotrows_server.dense._dlpack import gpu_of

_HOST_TYPES = np.ndarray, Strings


def read(engine: Engine, gpu: int | None, plans: list[Plan], deadline: float) -> list[ReadResult]:
    """Run read ops. The rows of each op are on the GPU if its ids are."""
    references, on_gpu = describe(plans)
    if on_gpu and any(plan.lengths is not None for plan in plans):
        gpu_arrays.wait_for_caller(gpu)  # Validation runs a kernel on lengths that are on the GPU.
    results: list[ReadResult] = []

    def allocate(shape: list[int], dtype: int, needs_found: bool) -> tuple[int, int]:
        """Make the next op's result, and return the addresses of its rows and its found flags."""
        plan = plans[len(results)]
        ids = plan.ids
        empty: Any = (
            np.empty if type(ids) in _HOST_TYPES else functools.partial(gpu_arrays.empty, like=ids)
        )
        axes = *row_axes(plan), shape[-1]
        if (rows := plan.out) is None:
            rows = empty(axes, FLOATS[dtype])
        else:
            check_out_shape(rows, axes)
        found = empty(ids.shape, np.bool_) if needs_found else None
        # The result holds views of these arrays, which the engine fills later.
        results.append(ReadResult(rows, found, 0, ids.shape))
        # The wait comes after the last allocation, because CuPy may hand out memory that earlier
        # work on its stream is still using.
        if on_gpu and len(results) == len(plans):
            gpu_arrays.wait_for_caller(gpu)
        return address_of(rows), 0 if found is None else address_of(found)

    version = engine.run(references, False, seconds_until(deadline), allocate, "")
    for result in results:
        result.version = version
    return results


def write(
    engine: Engine, gpu: int | None, plans: list[Plan], write_id: str | None, deadline: float
) -> int:
    """Apply write ops, and return the version that they made."""
    references, on_gpu = describe(plans)
    if on_gpu:
        gpu_arrays.wait_for_caller(gpu)
    # Two cases need the values on the host: the log stores them, and a write with a caller's own id
    # is compared with any duplicate of it.
    if engine.logging or (on_gpu and is_named(write_id)):
        return engine.write(_encode_write(plans, write_id), seconds_until(deadline), on_gpu)
    return engine.run(references, True, seconds_until(deadline), None, write_id or "")


def _encode_write(plans: list[Plan], write_id: str | None) -> bytes:
    """Return a WriteRequest. The engine logs and applies these bytes, so the two cannot differ."""

    def on_host(value: Any) -> Any:
        return to_host(value) if gpu_of(value) is not None else value

    parts, _ = requests.encode_ops([Plan(*map(on_host, plan)) for plan in plans])
    return b"".join([*parts, requests.encode_identity(write_id, None) if write_id else b""])


def search(engine: Engine, gpu: int | None, plan: SearchPlan, deadline: float) -> SearchResult:
    """Search a table. If any of the plan's arrays is on the GPU, the results are there too."""
    reads, array = ([plan.queries], None) if type(plan.queries) is Plan else ([], plan.queries)
    # The excluded keys form one bag for each query, so they are passed to the engine as a pool op.
    references, on_gpu = describe(
        [Plan(POOL, plan.table, plan.exclude, array, plan.lengths), *reads]
    )
    if on_gpu:
        gpu_arrays.wait_for_caller(gpu)
    seconds = seconds_until(deadline)
    keys, scores, counts, version = engine.search(references, plan.k, plan.metric, seconds)
    if isinstance(keys, list):
        keys = np.array(keys, object).reshape(scores.shape)
    arrays: list[Any] = [keys, scores, counts]
    if on_gpu:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(gpu):
            arrays = [each if each.dtype == object else cupy.asarray(each) for each in arrays]
    return SearchResult(arrays[0], arrays[1], arrays[2], version)
