"""This benchmark times an in-process lookup on the CPU backend against `numpy.take`."""

from collections.abc import Iterator

import numpy as np

import hotrows
import hotrows_server
from benchmarks.measure import Figure, call_times, micros

ROWS, DIM, COUNT, REPEATS = 10_000_000, 64, 16_384, 50


def run(_: str) -> Iterator[Figure]:
    with hotrows_server.open(device="cpu") as db:
        table = db.create_table("t", dim=DIM, num_rows=ROWS, init=hotrows.Uniform(-1, 1))
        weight = table.to_numpy()[1]
        # Each call gets fresh ids, because otherwise the rows would be in the CPU's cache.
        ids = np.random.default_rng(0).integers(ROWS, size=(6 * REPEATS, COUNT))
        assert np.array_equal(table[ids[0]], weight.take(ids[0], axis=0))
        time, peer = call_times(
            lambda i: table[ids[i]], lambda i: weight.take(ids[i], axis=0), repeats=REPEATS
        )
    yield Figure(
        "CPU backend, in process, 16,384 ids",
        micros(time),
        f"numpy.take {micros(peer)}",
        f"{peer / time:.2f}x as fast",
        "1x",
        time <= peer,
    )
