"""These tests check that two DDP processes take one step together, and fail together."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hotrows
import hotrows_server
from examples import dlrm
from examples.local_server import LocalServer
from hotrows import SGD, InvalidRequest
from hotrows.torch import Embedding, EmbeddingBag, Optimizer
from support import T, make, rows_of
from torch_support import PlainTorchDlrm, lossy, short_timeout, torch_device, train_dlrm, version


def join(path, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{path}", timedelta(seconds=120), world_size=2, rank=rank
    )


def as_rank(work, *arguments):
    return work(dist.get_rank(), *arguments)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Runs `work(rank, *arguments)` on both ranks, and returns their results."""
    path, spawn = tmp_path_factory.mktemp("ranks") / "store", multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, join, (path, 0)) as first,
        ProcessPoolExecutor(1, spawn, join, (path, 1)) as second,
    ):

        def run(work, *arguments):
            futures = [each.submit(as_rank, work, *arguments) for each in (first, second)]
            return [future.result() for future in futures]

        yield run


@pytest.fixture
def table(remote):
    return make(remote, optimizer=SGD(lr=1))


def failure_of(optimizer):
    with pytest.raises(hotrows.Error) as caught:
        optimizer.step()
    optimizer.zero_grad()
    return caught.value


def train(rank, tables, device):
    return train_dlrm(tables, "adagrad", device, seed=rank)


def test_dlrm_matches_plain_torch(ranks, remote, device):
    tables = dlrm.create_tables(remote, "adagrad")
    plain, before = PlainTorchDlrm(tables, "adagrad"), version(tables["users"])
    losses, dense = zip(*ranks(train, tables, torch_device(device)), strict=True)
    assert version(tables["users"]) == before + 200
    plain.assert_matches(tables, losses, dense[1])


def accumulate(rank, table):
    model = DistributedDataParallel(EmbeddingBag(table, mode="sum"))
    optimizer = Optimizer(model)
    with model.no_sync():
        model(torch.tensor([[0, 1 + rank]])).sum().backward()
    model(torch.tensor([[3] * rank], dtype=torch.int64)).sum().backward()
    optimizer.step()
    return rows_of(table)


def test_every_rank_reads_one_step_on_the_average(ranks, table):
    before = version(table)
    assert ranks(accumulate, table) == [[[0, 1], [2.5, 3.5], [4.5, 5.5], [6.5, 7.5]]] * 2
    assert version(table) == before + 1


def test_ranks_share_shards(ranks, shards):
    with hotrows.connect(shards.address) as db:
        table = make(db, optimizer=SGD(lr=1))
        assert ranks(accumulate, table) == [[[0, 1], [2.5, 3.5], [4.5, 5.5], [6.5, 7.5]]] * 2


def one_rank_idles(rank, table):
    layer = Embedding(table)
    if rank == 1:
        layer(1).sum().backward()
    Optimizer(layer).step()


def test_a_rank_without_gradients_counts_as_zeros(ranks, table):
    ranks(one_rank_idles, table)
    assert rows_of(table) == [T[0], [2.5, 3.5], *T[2:]]


def step_alone(rank, table):
    groups = [dist.new_group([0]), dist.new_group([1])]
    layer = Embedding(table)
    wrapped = DistributedDataParallel(layer, process_group=groups[rank])
    for optimizer in Optimizer(layer, process_group=groups[rank]), Optimizer(wrapped):
        layer(rank).sum().backward()
        optimizer.step()
    return str(failure_of(Optimizer(layer, process_group=groups[1 - rank])))


def test_a_group_is_the_one_given_or_else_the_models(ranks, table):
    before = version(table)
    assert ranks(step_alone, table) == [
        f"rank {r} is not a member of process_group" for r in (0, 1)
    ]
    assert rows_of(table) == [[-1, 0], [1, 2], *T[2:]] and version(table) == before + 4


def fail_and_recover(rank, table, lrs, factors):
    layer = Embedding(table)
    optimizer = Optimizer(layer)
    optimizer.param_groups[0]["lr"] = lrs[rank]
    (layer(0) * factors[rank]).sum().backward()
    error = failure_of(optimizer)
    optimizer.param_groups[0]["lr"] = 1
    layer(1).sum().backward()
    optimizer.step()
    return error


@pytest.mark.parametrize(
    ("lrs", "factors", "message"),
    [
        ([1, 1], [1, torch.nan], "finite"),
        ([1, -1], [1, 1], "on rank 1: lr must be"),
        ([1, 2], [1, 1], "same tables and learning rates"),
    ],
    ids=["in-the-write", "on-the-other-rank", "between-ranks"],
)
def test_an_error_is_raised_on_all_ranks(ranks, table, lrs, factors, message):
    for error in ranks(fail_and_recover, table, lrs, factors):
        assert isinstance(error, InvalidRequest) and message in str(error)
    assert rows_of(table) == [T[0], [2, 3], *T[2:]]


def scale(rank, table, as_view):
    model = nn.Sequential(Embedding(table), nn.Linear(2, 1))
    model = DistributedDataParallel(model, gradient_as_bucket_view=as_view)
    dense, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(model)
    scaler.scale(model(torch.tensor([rank]))).backward()
    scaler.step(dense)
    return str(failure_of(optimizer))


@pytest.mark.parametrize("as_view", [False, True])
def test_scaled_gradients_are_rejected(ranks, table, as_view):
    assert all("GradScaler" in message for message in ranks(scale, table, as_view))
    assert rows_of(table) == T


def lose_a_step(rank, server):
    with lossy(server, "T") as (proxy, layer):
        optimizer = Optimizer(layer)
        proxy.fates = ["request"] * 1000
        layer(rank).sum().backward()
        with short_timeout(layer):
            error = failure_of(optimizer)
        proxy.fates = []
        layer(2 + rank).sum().backward()
        optimizer.step()
    return error


def test_the_next_step_retries_an_unacknowledged_step(ranks, server, table):
    for error in ranks(lose_a_step, server.address):
        assert isinstance(error, hotrows.OutcomeUnknown) and "next step()" in str(error)
    assert rows_of(table) == (torch.tensor(T) - 0.5).tolist()


def use_own_engines(rank, device):
    with hotrows_server.open(device=device) as db:
        return str(failure_of(Optimizer(Embedding(make(db)))))


def test_ranks_cannot_use_engines_of_their_own(ranks, device):
    assert all("run `hotrows serve`" in message for message in ranks(use_own_engines, device))


def use_own_servers(rank, tables):
    layer = Embedding(tables[rank])
    optimizer = Optimizer(layer, lr=1)
    layer(0).sum().backward()
    optimizer.step()
    return str(failure_of(optimizer))


def test_ranks_on_different_servers_are_stopped(ranks, table):
    with LocalServer("--device", "cpu") as other, hotrows.connect(other.address) as db:
        messages = ranks(use_own_servers, [table, make(db)])
    assert all("connect them all to one server" in message for message in messages)


def use_join(rank, table):
    model = DistributedDataParallel(nn.Sequential(Embedding(table), nn.Linear(2, 1)))
    with model.join():
        model(torch.tensor([0])).backward()
        return str(failure_of(Optimizer(model)))


def test_uneven_inputs_are_rejected(ranks, table):
    assert all("join()" in message for message in ranks(use_join, table))
    assert rows_of(table) == T
