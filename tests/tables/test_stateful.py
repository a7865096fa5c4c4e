"""This test compares seeded runs of writes, growth and reads with a dict and torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hotrows import SGD, Adagrad, Adam, Lookup, Normal, Pool

DIM, KEYS = 6, 6000

OPTIMIZERS = {
    "sgd": (SGD(0.1), torch.optim.SGD, {}),
    "adagrad": (Adagrad(0.1, eps=1e-2), torch.optim.Adagrad, {"eps": 1e-2}),
    "adam": (Adam(0.1, eps=1e-2), torch.optim.SparseAdam, {"eps": 1e-2}),
}
LAYOUTS = {
    "keyed": {},
    "string": {"key_type": "string"},
    "host": {"placement": "host", "cache_bytes": 10_000},
}


class Model:
    """A `Model` is a dict of the present keys, over a torch table with a row for every key."""

    def __init__(self, initial, optimizer, options):
        self.held, self.initial = {}, torch.from_numpy(initial).double()
        self.weight = self.initial.clone().requires_grad_()
        self.optimizer = optimizer([self.weight], 0.1, **options)

    def add(self, numbers, keys):
        self.held.update(zip(keys[numbers].tolist(), numbers.tolist(), strict=True))

    def update(self, numbers, grads):
        self.optimizer.zero_grad()
        F.embedding(torch.from_numpy(numbers), self.weight, sparse=True).backward(grads)
        self.optimizer.step()

    def delete(self, numbers, keys):
        for key in keys[numbers].tolist():
            self.held.pop(key, None)
        self.weight.data[numbers] = self.initial[numbers]
        for state in self.optimizer.state[self.weight].values():
            if getattr(state, "ndim", 0):
                state[numbers] = 0


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_table_agrees_with_a_dict_and_torch(db, layout, optimizer):
    rng = np.random.default_rng([len(layout), len(optimizer)])
    keys = rng.integers(-(2**63), 2**63, KEYS)
    keys[:5] = 0, -1, 1 << 32, -(2**63), 2**63 - 1
    if layout == "string":
        keys = keys.astype(str).astype(object)
    ours, *theirs = OPTIMIZERS[optimizer]
    table = db.create_table("t", dim=DIM, init=Normal(1), optimizer=ours, **LAYOUTS[layout])
    model, reach, capacities = Model(table.lookup(keys).rows, *theirs), 10, set()

    for _ in range(300):
        action = rng.choice(
            ["put", "update", "delete", "grow", "read"], p=[0.2, 0.3, 0.2, 0.05, 0.25]
        )
        numbers = rng.integers(reach, size=rng.integers(1, reach // 2 + 2))
        if action == "grow":
            numbers, reach = np.arange(reach - 1, min(2 * reach, KEYS)), min(2 * reach, KEYS)
        values = rng.normal(size=(len(numbers), DIM)).astype("f4")
        if action in ("put", "grow"):
            table.put(keys[numbers], values)
            model.add(numbers, keys)
            model.weight.data.numpy()[numbers] = values
        elif action == "update":
            table.update(keys[numbers], values)
            model.add(numbers, keys)
            model.update(numbers, torch.from_numpy(values).double())
        elif action == "delete":
            table.delete(keys[numbers])
            model.delete(numbers, keys)
        else:
            bags, mode = rng.choice(numbers, (7, 11)), rng.choice(["sum", "mean", "max"]).item()
            looked, pooled = db.read([Lookup("t", keys[numbers]), Pool("t", keys[bags], mode=mode)])
            assert looked.found.tolist() == [key in model.held for key in keys[numbers].tolist()]
            np.testing.assert_allclose(looked.rows, model.weight.data[numbers], atol=1e-4)
            expected = F.embedding_bag(torch.from_numpy(bags), model.weight.data, mode=mode)
            np.testing.assert_allclose(pooled.rows, expected, atol=1e-3)
        info = table.info()
        assert info.size == len(model.held)
        capacities.add(info.row_bytes)

    listed, rows = table.to_numpy()
    assert listed.tolist() == sorted(model.held)
    numbers = [model.held[key] for key in listed.tolist()]
    np.testing.assert_allclose(rows, model.weight.data[numbers], atol=1e-4)
    assert len(capacities) > 5
