"""This benchmark pools 30M ids as one bag, and the same ids as 30,000 bags.

The ids are drawn uniformly from a table of a million rows. The two calls alternate, and each time
is the median of three. A remote call includes sending 240 MB of ids, and a call in process includes
copying them. With the ids on the GPU, which needs CuPy, almost all of the time is the kernels'.
"""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hotrows
import hotrows_server
from benchmarks.measure import Figure, call_times
from benchmarks.sharing import cases, known_rows

ROWS, DIM, BAGS, LENGTH = 1_000_000, 64, 30_000, 1000


def compare(
    where: str, db: hotrows.Client, device: str, ids: Any, sums: np.ndarray
) -> Iterator[Figure]:
    table = known_rows.create(db, "t", cases.scaled(ROWS), DIM)
    one_bag = ids.reshape(1, -1)

    def pool(bags: Any) -> Any:
        return table.pool(bags, timeout=cases.timeout_on(device)).rows

    for bags, expected in ((ids, sums), (one_bag, sums.sum(axis=0, keepdims=True))):
        rows = pool(bags)
        assert np.array_equal(rows if isinstance(rows, np.ndarray) else rows.get(), expected)
    one, many = call_times(lambda _: pool(one_bag), lambda _: pool(ids), repeats=1, rounds=3)
    yield Figure(
        f"one bag of {ids.size:,} ids, dim {DIM}, {where}",
        cases.millis(one / 1e6),
        f"{len(ids):,} bags {cases.millis(many / 1e6)}",
        f"{one / many:.2f}x the time",
        "2x",
        one <= 2 * many,
    )


def run(device: str) -> Iterator[Figure | str]:
    ids = known_rows.random_bags(cases.scaled(ROWS), cases.scaled(BAGS), LENGTH)
    sums = known_rows.sums_of(ids, DIM)

    def remote() -> Iterator[Figure]:
        with cases.serving(device) as (_, db):
            yield from compare("remote", db, device, ids, sums)

    def in_process() -> Iterator[Figure]:
        with hotrows_server.open(device=device) as db:
            yield from compare("in process", db, device, ids, sums)

    def gpu_ids() -> Iterator[Figure]:
        import cupy

        number = int(device.partition(":")[2] or 0)
        with cupy.cuda.Device(number), hotrows_server.open(device=device) as db:
            yield from compare("with the ids on the GPU", db, device, cupy.asarray(ids), sums)

    ways: list[Callable[[], Iterator[Figure]]] = [remote, in_process]
    if device != "cpu" and importlib.util.find_spec("cupy"):
        ways.append(gpu_ids)
    for way in ways:
        if cases.is_selected(way.__name__):
            yield from cases.reporting_failure(way.__name__, way())
    yield from cases.partial_run_note()
