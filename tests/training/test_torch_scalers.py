"""These tests check that no gradient that a GradScaler has scaled reaches a table."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hotrows import SGD, InvalidRequest
from hotrows.torch import Optimizer
from support import T, make, rows_of
from torch_support import ONE, STEPPED, row_summer, torch_device


class Subclass(torch.amp.GradScaler):
    pass


@pytest.fixture
def table(local):
    return make(local, optimizer=SGD(lr=1))


@pytest.fixture
def model(table):
    return row_summer(table)


def assert_refused(step):
    with pytest.raises(InvalidRequest, match="GradScaler"):
        step()


@pytest.mark.parametrize("given", ["nothing", "all", "the dense part", "the tables", "unscale_"])
def test_scaled_gradients_are_rejected_whatever_the_scaler_is_given(model, table, device, given):
    on = torch_device(device)
    optimizer, scaler = Optimizer(model.to(on)), torch.amp.GradScaler(on)
    scaler.scale(model(ONE)).backward()
    if given == "the tables":
        with pytest.raises(InvalidRequest, match="GradScaler"):
            scaler.step(optimizer)
    elif given == "unscale_":
        scaler.unscale_(optimizer)
    elif given != "nothing":
        scaler.step(torch.optim.SGD((model if given == "all" else model[1]).parameters(), lr=0))
        scaler.update()
    assert_refused(optimizer.step)
    del scaler
    assert_refused(optimizer.step)  # The gradients are still scaled.
    assert rows_of(table) == T

    optimizer.zero_grad()
    model(ONE).backward()
    optimizer.step()
    assert rows_of(table) == STEPPED


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, Subclass])
def test_a_scaler_that_replaces_a_disabled_one_is_detected(model, table, kind):
    optimizer, scaler = Optimizer(model), kind("cpu", enabled=False)
    scaler.scale(model(ONE)).backward()
    scaler.step(optimizer)
    scaler = kind("cpu", init_scale=1000)
    loss = checkpoint(lambda x: model(ONE) * x, torch.ones(1).requires_grad_(), use_reentrant=True)
    (scaler.scale([loss])[0] / 4).backward()
    assert_refused(optimizer.step)
    assert rows_of(table) == STEPPED


def test_a_scaler_hidden_from_the_collector_is_detected(model, table):
    optimizer, scaler = Optimizer(model), torch.amp.GradScaler("cpu")
    gc.freeze()
    try:
        scaler.scale(model(ONE)).backward()
    finally:
        gc.unfreeze()
    scaler.step(torch.optim.SGD(model.parameters()))
    assert_refused(optimizer.step)
    assert rows_of(table) == T


def test_a_scaler_may_train_the_rest_of_a_model_with_frozen_tables(model, table):
    model[0].requires_grad_(False)
    optimizer, scaler = Optimizer(model), torch.amp.GradScaler("cpu")
    scaler.scale(model(ONE)).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1))
    optimizer.step()
    assert rows_of(table) == T and model[1].weight.tolist() == [[-2, -3]]


def test_manual_loss_scaling_does_not_search_the_heap_each_time(model, table, monkeypatch):
    unused, disabled = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)
    optimizer, searches, search = Optimizer(model), [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *of: searches.append(1) or search(*of))
    for _ in range(16):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ONE) / 4 * torch.tensor(0.25)
        disabled.scale(loss).backward()
        disabled.step(optimizer)
    assert rows_of(table) == STEPPED and unused.is_enabled()
    assert len(searches) <= 2  # The second if the collector frees an earlier test's scaler.
