"""This benchmark times optimizer steps against torch's sparse optimizers.

Both sides are whole calls by the host's clock, with ids and gradients on the GPU. The time of
hotrows includes validating every id and gradient. torch runs `Adagrad.step` or `SparseAdam.step` on
a sparse gradient.
"""

from collections.abc import Iterator
from typing import Any

import cupy
import torch

import hotrows
import hotrows_server
from benchmarks.gpu import SETS, table_of, use_device, zipf
from benchmarks.measure import Figure, call_times, micros

DIM, COUNT = 128, 262_144

# Each entry has hotrows' optimizer, torch's, and the settings of both. With a state of 0 and a tiny
# eps, a step would be the gradient's sign, which rounding can flip, so the settings avoid that.
OPTIMIZERS: dict[str, tuple[Any, Any, dict[str, float]]] = {
    "Adagrad": (hotrows.Adagrad, torch.optim.Adagrad, {"initial_accumulator_value": 1}),
    "Adam": (hotrows.Adam, torch.optim.SparseAdam, {"eps": 1e-3}),
}


def uniform(rows: int, count: int) -> Any:
    return torch.randint(rows, (count,), device="cuda")


DRAWS: dict[str, Any] = {"uniform": uniform, "Zipf 1.05": zipf}


def step(db: hotrows.Client, rows: int, kind: str, count: int, draw: str, target: float) -> Figure:
    our_kind, their_kind, settings = OPTIMIZERS[kind]
    ids = [DRAWS[draw](rows, count) for _ in range(SETS)]
    weight = torch.nn.Parameter(torch.randn(rows, DIM, device="cuda"))
    table = table_of(db, weight.data, optimizer=our_kind(0.01, **settings))
    optimizer = their_kind([weight], 0.01, **settings)
    grads = torch.randn(count, DIM, device="cuda")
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
    work = f"{kind}, {count:,} {draw} ids of {rows / 1e6:g}M, dim 128"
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
    use_device(device)
    # The checks are off by default, but torch warns unless they are turned off explicitly.
    torch.sparse.check_sparse_tensor_invariants.disable()
    torch.cuda.empty_cache()
    # Both sides' rows and Adam's state take 31 GB at 10M rows.
    rows = 10_000_000 if torch.cuda.mem_get_info()[0] > 36e9 else 2_500_000
    with hotrows_server.open(device=device) as db:
        for case in (
            ("Adagrad", COUNT, "uniform", 3.5),
            ("Adagrad", COUNT, "Zipf 1.05", 15),
            ("Adagrad", 8192, "uniform", 5),
            ("Adam", COUNT, "uniform", 3),
        ):
            yield step(db, rows, *case)
            torch.cuda.empty_cache()
        yield one_hot_row(db)
