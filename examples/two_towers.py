"""This example trains a two-tower model without torch, using hotrows Tensors and tables."""

import argparse
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import hotrows
from examples import ratings
from examples.local_server import LocalServer
from examples.ratings import Ratings
from hotrows import Lookup
from hotrows_server import dense
from hotrows_server.dense import Tensor

DIM, HIDDEN, BATCH, EPOCHS = 16, 32, 1024, 6
TOWER_LR, L2 = 0.02, 0.05


class Tower:
    """A `Tower` is a residual network with one hidden layer, applied to a table's rows."""

    def __init__(self, rng: np.random.Generator, device: str) -> None:
        first = rng.normal(0, DIM**-0.5, (DIM, HIDDEN))
        initial = first, np.zeros(HIDDEN), rng.normal(0, 0.05, (HIDDEN, DIM)), np.zeros(DIM)
        self.weights = [Tensor(values, device=device) for values in initial]

    def __call__(self, rows: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.weights
        return rows + (rows @ first + first_bias).relu() @ second + second_bias

    def step(self) -> None:
        for weight in self.weights:
            assert weight.grad is not None
            weight.data -= TOWER_LR * weight.grad
            weight.grad = None


class Model:
    """A `Model` predicts a rating from the dot product of a user tower and an item tower."""

    def __init__(self, db: hotrows.Client, data: Ratings, mean: float, device: str) -> None:
        self._db, self._data, self._mean, self._device = db, data, mean, device
        rng = np.random.default_rng(0)
        self._towers = Tower(rng, device), Tower(rng, device)
        for name in ("users", "items"):
            init, optimizer = hotrows.Normal(std=0.1), hotrows.Adagrad(lr=0.1)
            db.create_table(name, dim=DIM, init=init, optimizer=optimizer)

    def _forward(self, batch: NDArray[np.int64]) -> tuple[list[Lookup], list[Tensor], Tensor]:
        """Return the reads, their rows, and the mean squared error."""
        reads = [Lookup("users", self._data.users[batch]), Lookup("items", self._data.items[batch])]
        rows = [Tensor(result.rows, device=self._device) for result in self._db.read(reads)]
        user, item = (tower(each) for tower, each in zip(self._towers, rows, strict=True))
        error = (user * item).sum(1) + self._mean - self._data.stars[batch]
        return reads, rows, (error**2).mean()

    def train(self, batch: NDArray[np.int64]) -> None:
        reads, rows, loss = self._forward(batch)
        users, items = rows
        (loss + L2 * (users**2 + items**2).sum(1).mean()).backward()
        for tower in self._towers:
            tower.step()
        # The write is atomic, so either both tables are updated or neither is.
        grads = [np.asarray(each.grad) for each in rows]
        self._db.write([read.backward(grad) for read, grad in zip(reads, grads, strict=True)])

    def rmse(self, batch: NDArray[np.int64]) -> float:
        return float(self._forward(batch)[2].sqrt())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.two_towers", description=__doc__)
    parser.add_argument(
        "ratings", nargs="?", type=Path, help="MovieLens's ratings.csv; else made up"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    options = parser.parse_args()
    try:
        data = ratings.read(options.ratings) if options.ratings else ratings.make()
        device = dense.zeros(0, device=options.device).device
    except (ratings.BadFile, hotrows.Error) as error:
        sys.exit(f"error: {error}")
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(data.stars)), [len(data.stars) // 10])
    mean = float(data.stars[train].mean())

    server = LocalServer("--device", "cpu" if device == "numpy" else device)
    with server, hotrows.connect(server.address, timeout=60) as db:
        model = Model(db, data, mean, device)
        print(f"Training on {len(train):,} ratings, on {device}")
        for epoch in range(1, EPOCHS + 1):
            for batch in np.array_split(rng.permutation(train), -(-len(train) // BATCH)):
                model.train(batch)
            print(f"Epoch {epoch}: held-out RMSE {model.rmse(test):.3f}")
    guessing = np.sqrt(np.mean((data.stars[test] - mean) ** 2))
    print(f"Always guessing the mean would give {guessing:.3f}")


if __name__ == "__main__":
    main()
