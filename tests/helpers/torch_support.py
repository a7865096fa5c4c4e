"""This module has the fixtures and helpers of the tests of hotrows.torch."""

import contextlib
import os
from itertools import islice
from unittest import mock

import pytest
import torch
from torch import nn

import hotrows
from examples import clicks, dlrm
from hotrows.torch import Embedding
from proxy import LossyProxy
from support import T

STEPS = 200
ONE = torch.tensor([1])
STEPPED = [T[0], [2, 3], *T[2:]]  # The rows after one step on the sum of row 1.

# torch's threads spin between these tiny ops, and on a busy machine starve the server.
torch.set_num_threads(1)


def need_torch_gpu():
    if not torch.cuda.is_available():
        stop = pytest.fail if os.environ.get("HOTROWS_TEST_REQUIRE_GPU") else pytest.skip
        stop("this torch has no CUDA")


def torch_device(device):
    """Return the device for tensors: that of the tables, if this build of torch supports it."""
    return device if torch.cuda.is_available() else "cpu"


def row_summer(table):
    """Return a model whose output is the sum of a row."""
    dense = nn.Linear(2, 1, bias=False)
    nn.init.ones_(dense.weight)
    return nn.Sequential(Embedding(table), dense)


def version(table):
    return table.lookup([]).version


@contextlib.contextmanager
def lossy(server, name):
    """Yield a proxy for the server at this address, and a layer that goes through it."""
    with (
        LossyProxy(server) as proxy,
        hotrows.connect(server) as direct,
        hotrows.connect(proxy.address) as db,
    ):
        # The proxy passes only reads and writes.
        db._body._transport.call = direct._body._transport.call
        yield proxy, Embedding(db.table(name))


def short_timeout(layer):
    """Within this context, the layer's client has a short timeout."""
    return mock.patch.object(layer.table._body._client, "_timeout", 0.5)


def assert_close(table, weight, **tolerances):
    rows = torch.from_numpy(table.to_numpy()[1])
    torch.testing.assert_close(rows, weight.detach().cpu(), **tolerances)


def batches(seed, device="cpu"):
    return islice(clicks.batches(dlrm.BATCH, seed=seed, device=device), STEPS)


def train_dlrm(tables, optimizer, device, seed):
    """Return the example's losses, and its dense part."""
    model, optimizers = dlrm.build(tables, optimizer, device)
    losses = list(dlrm.train(model, optimizers, batches(seed, device)))
    dense = getattr(model, "module", model).state_dict()
    return losses, {name: value.cpu().numpy() for name, value in dense.items()}


class PlainTorchDlrm(dlrm.DLRM):
    """This is the DLRM example in plain torch on the CPU, starting from the tables' rows."""

    def __init__(self, tables, optimizer):
        bags = {
            name: nn.EmbeddingBag.from_pretrained(
                torch.from_numpy(table.to_numpy()[1]), freeze=False, sparse=True
            )
            for name, table in tables.items()
        }
        torch.manual_seed(0)
        super().__init__({feature: bags[table] for feature, (table, *_) in clicks.FEATURES.items()})
        self.rows = {name: bag.weight for name, bag in bags.items()}
        kind, lr, table_lr = dlrm.OPTIMIZERS[optimizer]
        sparse = torch.optim.SparseAdam if kind == "Adam" else getattr(torch.optim, kind)
        self.optimizers = [
            getattr(torch.optim, kind)(self.dense.parameters(), lr=lr),
            sparse(list(self.rows.values()), lr=table_lr),
        ]

    def embed(self, batch):
        return [bag(*batch.bags[name]) for name, bag in self.bags.items()]

    def assert_matches(self, tables, losses, dense):
        """Train on the mean of the ranks' losses, and compare. Rank r's data has seed r."""
        first = {name: rows.detach().clone() for name, rows in self.rows.items()}
        own = []
        with torch.sparse.check_sparse_tensor_invariants():
            for shards in zip(*map(batches, range(len(losses))), strict=True):
                self.zero_grad()
                each = torch.stack([nn.BCEWithLogitsLoss()(self(b), b.clicked) for b in shards])
                each.mean().backward()
                for optimizer in self.optimizers:
                    optimizer.step()
                own.append(each.detach())
        torch.testing.assert_close(torch.tensor(losses).T, torch.stack(own), atol=1e-4, rtol=0)
        for name, value in dense.items():
            torch.testing.assert_close(
                torch.tensor(value), self.state_dict()[name], atol=1e-3, rtol=0
            )
        for name, table in tables.items():
            # Otherwise the comparison would prove little.
            assert (self.rows[name] - first[name]).abs().max() > 0.05
            assert_close(table, self.rows[name], atol=1e-3, rtol=0)
