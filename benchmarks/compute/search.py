"""This benchmark times exact search against torch's matmul and `topk`, and lookups beside it.

Times are whole calls in process, on normally distributed rows. Those of hotrows run from the host
to the host, while torch's queries and results stay on the GPU.

A search for one query is bound by memory: its scan takes about 285 µs, and only reading the rows
takes 282 µs. A keyed table also reads its index. `l2` subtracts before it squares, to avoid
cancellation, and so it cannot use tensor cores.
"""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, table_of, use_device
from benchmarks.measure import Figure, call_times, latencies, micros

ROWS, DIM, K = 10_000_000, 64, 100
TARGETS = {1: 1.25, 64: 3}  # The key is the number of queries.
IDS, LOOKUPS, ROUNDS = 64, 2000, 5


def similarities(weight: Any, queries: Any, metric: str) -> Any:
    if metric == "dot":
        return queries @ weight.T
    if metric == "cosine":
        return (queries / queries.norm(dim=1, keepdim=True)) @ weight.T / weight.norm(dim=1)
    return 2 * queries @ weight.T - (weight**2).sum(dim=1) - (queries**2).sum(dim=1, keepdim=True)


def check(table: hotrows.Table, weight: Any, queries: Any, metric: str = "dot") -> None:
    hits = table.search(queries.float().cpu().numpy(), k=K, metric=metric)  # type: ignore[arg-type]
    exact = similarities(weight.float(), queries.float(), metric)
    ours = torch.from_numpy(-hits.scores if metric == "l2" else hits.scores).cuda()
    for expected in (exact.topk(K).values, exact.gather(1, torch.from_numpy(hits.keys).cuda())):
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def against_torch(
    table: hotrows.Table, weight: Any, count: int, kind: str, target: float | None
) -> Figure:
    """Time a search from host to host against torch, whose queries and results stay on the GPU."""
    on_gpu = torch.randn(SETS, count, DIM, device="cuda", dtype=weight.dtype)
    on_host = on_gpu.float().cpu().numpy()
    check(table, weight, on_gpu[0])

    def peer(repeat: int) -> None:
        (on_gpu[repeat % SETS] @ weight.T).topk(K)
        torch.cuda.synchronize()

    # The rounds last about a second in all, so that one stall of the host cannot move the median.
    ours, theirs = call_times(
        lambda i: table.search(on_host[i % SETS], k=K),
        peer,
        repeats=2 * SETS,
        rounds=60 if count == 1 else 10,
    )
    return Figure(
        f"top {K} of 10M {kind} rows, dim {DIM}, {count} {'query' if count == 1 else 'queries'}",
        micros(ours),
        f"torch {micros(theirs)}",
        f"{theirs / ours:.2f}x as fast",
        f"{target}x" if target else "",
        theirs >= (target or 0) * ours,
    )


def by_metric(table: hotrows.Table, weight: Any, metric: Any) -> Figure:
    on_gpu = torch.randn(64, DIM, device="cuda", dtype=weight.dtype)
    on_host = on_gpu.float().cpu().numpy()
    check(table, weight, on_gpu, metric)
    one, many = call_times(
        lambda i: table.search(on_host[i % 64], k=K, metric=metric),
        lambda _: table.search(on_host, k=K, metric=metric),
        repeats=SETS,
    )
    work = f"the same by {metric}, 1 and 64 queries"
    return Figure(work, f"{micros(one)} and {micros(many)}", "", "", "", True)


def lookups_beside(table: hotrows.Table, count: int) -> Figure:
    queries = np.random.default_rng(1).standard_normal((count, DIM), np.float32)
    quiet, busy = [], []

    def keep_searching(stop: threading.Event) -> None:
        while not stop.is_set():
            table.search(queries, k=K)

    for _ in range(ROUNDS):
        quiet += latencies(table, ROWS, lookups=LOOKUPS, ids=IDS)
        thread = threading.Thread(target=keep_searching, args=(stop := threading.Event(),))
        thread.start()
        busy += latencies(table, ROWS, lookups=LOOKUPS, ids=IDS)
        stop.set()
        thread.join()
    before, during = (np.percentile(times, [50, 99]) for times in (quiet, busy))
    return Figure(
        f"p50 and p99 of a lookup of {IDS} ids, beside searches of {count:,}",
        " and ".join(map(micros, during)),
        "alone " + " and ".join(map(micros, before)),
        f"p99 {during[1] - before[1]:+,.0f} µs",
        "+200 µs",
        bool(during[1] - before[1] < 200),
    )


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    weight = torch.randn(ROWS, DIM, device="cuda", dtype=torch.float16)
    with hotrows_server.open(device=device) as db:
        table = table_of(db, weight)
        for count, target in TARGETS.items():
            yield against_torch(table, weight, count, "float16", target)
        for metric in ("cosine", "l2"):
            yield by_metric(table, weight, metric)
        for count in (1, 1024):
            yield lookups_beside(table, count)

        keyed = db.create_table("keyed", dim=DIM, dtype="float16")
        for ids in torch.arange(ROWS, device="cuda").split(1 << 20):
            keyed.put(ids, weight[ids])
        for count in TARGETS:
            yield against_torch(keyed, weight, count, "keyed float16", None)
        weight = weight.float()
        table = table_of(db, weight)
        for count in TARGETS:
            yield against_torch(table, weight, count, "float32", None)
