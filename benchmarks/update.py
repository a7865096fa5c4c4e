"""Adagrad with gradients on the GPU, against torch's sparse step. Both are timed as whole calls."""

from collections.abc import Iterator
from typing import Any

import cupy
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, table_of, use
from benchmarks.measure import Figure, call_times, micros

DIM, COUNT = 128, 262_144


def uniform(rows: int) -> Any:
    return torch.randint(rows, (COUNT,), device="cuda")


def zipf(rows: int, exponent: float = 1.05) -> Any:
    """Draw ranks by the inverse of a bounded power law, and scatter them over the table."""
    share = torch.rand(COUNT, device="cuda", dtype=torch.float64)
    ranks = (1 + share * (rows ** (1 - exponent) - 1)) ** (1 / (1 - exponent))
    return (ranks.long() - 1).clamp(0, rows - 1) * 2_654_435_761 % rows


def adagrad(db: hotrows.Client, rows: int, name: str, ids: list[Any], target: float) -> Figure:
    weight = torch.nn.Parameter(torch.randn(rows, DIM, device="cuda"))
    # From a state of 0, a step is the gradient's sign, which rounding can flip.
    table = table_of(db, weight.data, optimizer=hotrows.Adagrad(0.01, initial_accumulator_value=1))
    optimizer = torch.optim.Adagrad([weight], 0.01, initial_accumulator_value=1)
    grads = torch.randn(COUNT, DIM, device="cuda")
    our_ids, our_grads = [cupy.from_dlpack(each) for each in ids], cupy.from_dlpack(grads)

    def ours(i: int) -> None:
        table.update(our_ids[i % SETS], our_grads)

    def theirs(i: int) -> None:
        weight.grad = torch.sparse_coo_tensor(ids[i % SETS][None], grads, weight.shape)
        optimizer.step()
        torch.cuda.synchronize()

    for i in range(2):
        ours(i)
        theirs(i)
        assert torch.allclose(torch.from_dlpack(table[our_ids[i]]), weight.data[ids[i]], atol=1e-5)
    time, peer = call_times(ours, theirs, repeats=SETS)
    work = f"Adagrad, 262,144 {name} ids of {rows / 1e6:g}M, dim 128"
    speed = peer / time
    return Figure(
        work,
        micros(time),
        f"torch {micros(peer)}",
        f"{speed:.1f}x as fast",
        f"{target}x",
        speed >= target,
    )


def one_hot_row(db: hotrows.Client) -> Figure:
    table = table_of(db, torch.zeros(100_000, DIM, device="cuda"), optimizer=hotrows.SGD(lr=1))
    distinct, grads = cupy.arange(100_000), cupy.ones((100_000, DIM), "float32")
    same = cupy.full_like(distinct, 2)
    table.update(same, grads)
    assert (table[2] == -100_000).all()
    time, peer = call_times(
        lambda _: table.update(same, grads), lambda _: table.update(distinct, grads), repeats=10
    )
    ratio = time / peer
    return Figure(
        "SGD, one id 100,000 times, dim 128",
        micros(time),
        f"distinct ids {micros(peer)}",
        f"{ratio:.2f}x the time",
        "1.5x",
        ratio <= 1.5,
    )


def run(device: str) -> Iterator[Figure]:
    use(device)
    torch.sparse.check_sparse_tensor_invariants.disable()  # As it is by default, less a warning.
    torch.cuda.empty_cache()
    # Both sides' rows and state take 20 GB at 10M rows.
    rows = 10_000_000 if torch.cuda.mem_get_info()[0] > 24e9 else 3_000_000
    with hotrows_server.open(device=device) as db:
        for name, draw, target in (("uniform", uniform, 3.5), ("Zipf 1.05", zipf, 15)):
            yield adagrad(db, rows, name, [draw(rows) for _ in range(SETS)], target)
            torch.cuda.empty_cache()
        yield one_hot_row(db)
