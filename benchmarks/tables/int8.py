"""This benchmark times pools of an int8 table against a float32 table with the same rows.

Ids and rows are on the GPU. The result compares kernel times, measured as in `gather`.
"""

from collections.abc import Iterator

import cupy
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, kernel_time, use_device
from benchmarks.measure import Figure, call_times, micros

ROWS, DIM, BAGS, BAG = 10_000_000, 128, 32_768, 32


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    with hotrows_server.open(device=device) as db:
        floats = db.create_table("floats", dim=DIM, num_rows=ROWS, init=hotrows.Uniform(-1, 1))
        codes = db.create_table("codes", dim=DIM, num_rows=ROWS, dtype="int8")
        for part in cupy.array_split(cupy.arange(ROWS), 20):
            codes.put(part, floats[part])
        ids = [
            cupy.from_dlpack(torch.randint(ROWS, (BAGS, BAG), device="cuda")) for _ in range(SETS)
        ]
        assert abs(codes.pool(ids[0]).rows - floats.pool(ids[0]).rows).max() <= BAG / 255
        calls = (lambda i: codes.pool(ids[i % SETS]), lambda i: floats.pool(ids[i % SETS]))
        time, peer = (kernel_time(call, 40) for call in calls)
        whole, peer_whole = call_times(*calls, repeats=SETS)
    yield Figure(
        "pool 32,768 x 32, dim 128, int8",
        f"{micros(time)} (whole call {micros(whole)})",
        f"float32 {micros(peer)} ({micros(peer_whole)})",
        f"{peer / time:.2f}x as fast",
        "2x",
        peer >= 2 * time,
    )
