"""This benchmark times lookups in a keyed table against a dense table with the same rows.

Keys and rows are on the GPU. The result compares kernel times, measured as in `gather`. The 2^23
keys fill half of the index's cells, which is a load factor of 0.5.
"""

from collections.abc import Iterator
from typing import Any

import cupy
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, kernel_time, table_of, use_device
from benchmarks.measure import Figure, call_times, micros

ROWS, DIM, COUNT = 1 << 23, 64, 1 << 20  # That many keys fill half of an index's 2^24 cells.


def find(db: hotrows.Client, name: str, keys: Any) -> Iterator[Figure]:
    weight = torch.randn(ROWS, DIM, device="cuda")
    dense, keyed = table_of(db, weight), db.create_table("keyed", dim=DIM)
    for ids in torch.arange(ROWS, device="cuda").split(COUNT):
        keyed.put(keys[ids], weight[ids])
    drawn = [torch.randint(ROWS, (COUNT,), device="cuda") for _ in range(SETS)]
    slots = [cupy.from_dlpack(each) for each in drawn]
    wanted = [cupy.from_dlpack(keys[each]) for each in drawn]
    result = keyed.lookup(wanted[0])
    assert result.found.all() and (result.rows == dense[slots[0]]).all()

    calls = (lambda i: keyed.lookup(wanted[i % SETS]), lambda i: dense.lookup(slots[i % SETS]))
    time, peer = (kernel_time(call, 40) for call in calls)
    whole, peer_whole = call_times(*calls, repeats=SETS)
    yield Figure(
        f"find and gather 1M {name}, dim 64, load 0.5",
        f"{micros(time)} (whole call {micros(whole)})",
        f"dense {micros(peer)} ({micros(peer_whole)})",
        f"{time / peer:.2f}x the time",
        "1.5x",
        time <= 1.5 * peer,
    )
    each = keyed.info().index_bytes / len(keyed)
    # At this load, a key has two 16-byte cells, plus 4.8 bytes for the list of spare slots.
    assert round(each, 1) == 36.8, "the load is not 0.5"
    yield Figure(f"index of 8.4M {name}", "", "", f"{each:.1f} bytes a key", "48", each <= 48)


def run(device: str) -> Iterator[Figure]:
    use_device(device)
    with hotrows_server.open(device=device) as db:
        yield from find(
            db, "random keys", torch.randint(-(2**63), 2**63 - 1, (ROWS,), device="cuda")
        )
        yield from find(db, "multiples of 2^32", torch.arange(ROWS, device="cuda") << 32)
    torch.cuda.empty_cache()
