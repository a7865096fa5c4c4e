"""This example trains a small DLRM whose tables are in hotrows and whose dense layers are local.

python -m examples.dlrm --optimizer adam                          # starts a server of its own
torchrun --nproc-per-node 2 -m examples.dlrm --server localhost:50051
"""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import torch
import torch.distributed as dist
from torch import nn

import hotrows
import hotrows.torch
from examples import clicks
from examples.local_server import LocalServer

DIM, BATCH = 16, 256
# For each optimizer: its class name, which is the same in torch and hotrows, the learning rate of
# the dense layers, and the learning rate of the tables.
OPTIMIZERS = {
    # The tables need a high rate, because the loss is a mean over the batch and so each row's
    # gradient is small.
    "sgd": ("SGD", 0.5, 20.0),
    "adagrad": ("Adagrad", 0.03, 0.03),
    "adam": ("Adam", 0.003, 0.01),
}


class Dense(nn.Module):
    """`Dense` holds the model's dense layers, which are everything except the embedding tables."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(clicks.NUMBERS, 32), nn.SiLU(), nn.Linear(32, DIM))
        pairs = torch.triu_indices(features + 1, features + 1, offset=1)
        self.register_buffer("pairs", pairs, persistent=False)
        self.top = nn.Sequential(nn.Linear(DIM + pairs.shape[1], 32), nn.SiLU(), nn.Linear(32, 1))

    def logits(self, numbers: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        """Return each impression's logit. `sparse` has the shape [batch, features, DIM]."""
        dense = self.bottom(numbers)
        vectors = torch.cat([dense[:, None], sparse], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)

    def forward(self, numbers: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
        return self.logits(numbers, sparse).sigmoid()


class DLRM(nn.Module):
    """A `DLRM` feeds one embedding bag per feature into the dense layers."""

    def __init__(self, bags: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.bags = nn.ModuleDict(bags)
        self.dense = Dense(len(bags))

    def embed(self, batch: clicks.Batch) -> list[torch.Tensor]:
        # `fetch` reads all features in one round trip. Calling each layer would give the same rows,
        # but would take one round trip per layer.
        return hotrows.torch.fetch([(bag, *batch.bags[name]) for name, bag in self.bags.items()])

    def forward(self, batch: clicks.Batch) -> torch.Tensor:
        return self.dense.logits(batch.numbers, torch.stack(self.embed(batch), dim=1))


def create_tables(db: hotrows.Client, optimizer: str) -> dict[str, hotrows.Table]:
    """Create the tables, or reuse the tables that an earlier run or another rank created."""
    kind, _, lr = OPTIMIZERS[optimizer]
    return {
        name: db.create_table(
            f"dlrm.{optimizer}.{name}",
            dim=DIM,
            num_rows=rows,
            init=hotrows.Normal(std=0.1),
            optimizer=getattr(hotrows, kind)(lr=lr),
            exist_ok=True,
        )
        for name, rows in clicks.TABLE_ROWS.items()
    }


def build(
    tables: Mapping[str, hotrows.Table], optimizer: str, device: str
) -> tuple[nn.Module, list[torch.optim.Optimizer]]:
    """Return the model, with an optimizer for its dense part and one for its tables."""
    bags = {
        feature: hotrows.torch.EmbeddingBag(tables[table], mode="mean")
        for feature, (table, _, _) in clicks.FEATURES.items()
    }
    torch.manual_seed(0)
    model = DLRM(bags).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    kind, lr, _ = OPTIMIZERS[optimizer]
    dense = getattr(torch.optim, kind)(model.parameters(), lr=lr)
    return model, [dense, hotrows.torch.Optimizer(model)]


def train(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], batches: Iterable[clicks.Batch]
) -> Iterator[float]:
    """Take one step per batch, and yield its loss. This is an ordinary PyTorch training loop."""
    for batch in batches:
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.clicked)
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.item()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--server", help="the address of a running `hotrows serve`")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu", help="of the dense part")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if "RANK" in os.environ and not options.server:
        parser.error("the ranks must share a server: run `hotrows serve`, and pass --server")
    return options


def main() -> None:
    options = _options()
    with contextlib.ExitStack() as stack:
        if "RANK" in os.environ:  # Set by torchrun.
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        rank = dist.get_rank() if dist.is_initialized() else 0
        address = options.server or stack.enter_context(LocalServer()).address
        db = stack.enter_context(hotrows.connect(address.split(",")))
        tables = create_tables(db, options.optimizer)
        model, optimizers = build(tables, options.optimizer, options.device)
        batches = islice(clicks.batches(BATCH, seed=rank, device=options.device), options.steps)
        losses = []
        for step, loss in enumerate(train(model, optimizers, batches), 1):
            losses.append(loss)
            if rank == 0 and (step % 20 == 0 or step == options.steps):
                print(f"step {step:4}: loss {statistics.fmean(losses[-20:]):.4f}")


if __name__ == "__main__":
    try:
        main()
    except hotrows.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
