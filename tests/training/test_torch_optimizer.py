"""These tests check that a step is one write of the gradients that torch would have applied."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import hotrows
from hotrows import SGD, Adagrad, InvalidRequest
from hotrows.torch import Embedding, EmbeddingBag, Optimizer
from support import T, make, rows_of
from torch_support import ONE, STEPPED, assert_close, row_summer, torch_device, version

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:Attempting to run cuBLAS",  # From torch, in a process's first backward on a GPU.
)


@pytest.fixture
def table(local):
    return make(local, optimizer=SGD(lr=1))


@pytest.fixture
def model(table):
    return row_summer(table)


def test_layers_that_share_a_table_take_one_step(remote):
    shared, other = make(remote, optimizer=Adagrad(lr=0.1)), make(remote, name="other")
    layers = nn.ModuleList(
        [Embedding(shared), EmbeddingBag(remote.table("T"), mode="sum"), Embedding(other)]
    )
    optimizer, before = Optimizer(layers), version(shared)
    assert [(g["table"], g["lr"]) for g in optimizer.param_groups] == [("T", 0.1), ("other", 0.01)]
    layers[0](ONE).backward(torch.tensor([[1.0, 2.0]]))
    layers[1](ONE[None]).backward(torch.tensor([[3.0, -2.0]]))
    layers[2](ONE).sum().backward()
    assert version(shared) == before
    optimizer.step()
    assert version(shared) == before + 1
    assert shared[1].tolist() == pytest.approx([2.9, 4])
    assert other[1].tolist() == pytest.approx([2.99, 3.99])


def test_a_step_may_have_more_gradients_than_a_request_has_ops(table):
    layers = nn.ModuleList([Embedding(table), EmbeddingBag(table)])
    optimizer, before = Optimizer(layers, lr=2**-10), version(table)
    for _ in range(512):
        sum(layers[0](ONE) + layers[1]([[2, 3]]) for _ in range(2)).sum().backward()
    optimizer.step()
    assert rows_of(table) == [T[0], [2, 3], [4.5, 5.5], [6.5, 7.5]]
    assert version(table) == before + 1


def test_a_gradient_is_applied_once(model, table):
    optimizer, before = Optimizer(model), version(table)
    model(ONE).backward()
    optimizer.step()
    optimizer.step()
    assert rows_of(table) == STEPPED and version(table) == before + 1


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("whose", ["optimizer", "model", "layer"])
def test_zero_grad_discards_the_tables_gradients(model, table, whose, set_to_none):
    optimizer = Optimizer(model)
    model(torch.tensor([0])).backward()
    loss = model(ONE)
    {"optimizer": optimizer, "model": model, "layer": model[0]}[whose].zero_grad(set_to_none)
    loss.backward()
    optimizer.step()
    assert rows_of(table) == STEPPED


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_the_dense_optimizer_leaves_the_tables_alone(model, table, device, kind, how, set_to_none):
    model.to(torch_device(device))
    dense, optimizer = kind(model.parameters(), lr=0.5, **how), Optimizer(model)
    model(ONE).backward()
    dense.step()
    dense.zero_grad(set_to_none)
    assert sum(parameter.numel() for parameter in model.parameters()) == 2
    assert rows_of(table) == T
    weight = model[1].weight.clone()
    optimizer.step()
    assert rows_of(table) == STEPPED
    assert torch.equal(model[1].weight, weight) and (weight < 1).all()


def subtract(parameter):
    parameter -= 0.5 * parameter.grad


def to_none(parameter):
    parameter.grad = None


@pytest.mark.parametrize(
    "clear", [to_none, lambda p: p.grad.zero_(), lambda p: p.grad.data.zero_()]
)
@pytest.mark.parametrize(
    "update",
    [
        subtract,
        lambda p: p.data.add_(other=p.grad.data, alpha=-0.5),
        lambda p: torch.optim.SGD([p], lr=0.5, foreach=True).step(),
    ],
)
def test_a_hand_written_step_leaves_the_tables_alone(model, table, update, clear):
    optimizer = Optimizer(model)
    model(torch.tensor([0])).backward()
    for parameter in model.parameters():  # With no update, this is zero_grad.
        clear(parameter)
    model(ONE).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            update(parameter)
            clear(parameter)
    optimizer.step()
    assert rows_of(table) == STEPPED and model[1].weight.tolist() == [[-0.5, -1]]


@pytest.mark.parametrize("whose", ["optimizer", "model"])
def test_a_step_whose_gradients_were_all_discarded_warns(model, table, whose):
    optimizer = Optimizer(model)
    model(ONE).backward()
    {"optimizer": optimizer, "model": model}[whose].zero_grad()
    with pytest.warns(UserWarning, match="discarded before this step") as caught:
        optimizer.step()
    optimizer.step()  # With no warning, as no gradient came.
    assert rows_of(table) == T and caught[0].filename == __file__


def test_only_a_backward_pass_leaves_gradients(model, table):
    optimizer, before = Optimizer(model), version(table)
    model(ONE)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not model[0](ONE).requires_grad
    torch.autograd.grad(model(ONE), list(model.parameters()))
    model(ONE).backward(inputs=[model[1].weight])
    optimizer.step()
    assert version(table) == before
    model.eval()(ONE).backward()  # As in torch, eval() does not stop learning.
    optimizer.step()
    assert rows_of(table) == STEPPED


def test_a_frozen_layer_does_not_learn_until_unfrozen(model, table):
    optimizer = Optimizer(model.requires_grad_(False))
    model[1].requires_grad_(True)
    for expected in T, STEPPED:
        model(ONE).backward()
        optimizer.step()
        assert rows_of(table) == expected
        model.requires_grad_(True)


def test_closures_checkpointing_and_autocast_work(model, table):
    def closure():
        with torch.autocast("cpu", torch.bfloat16):
            loss = checkpoint(model, ONE, use_reentrant=False)
        loss.backward()
        return loss

    with torch.no_grad():
        assert Optimizer(model).step(closure).item() == 7
    assert rows_of(table) == STEPPED


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, gamma=0.5),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda n: n / 4, lambda n: 0.5**n]),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, 8, cycle_momentum=False),
    ],
    ids=["step", "lambda", "cosine", "one-cycle"],
)
def test_schedulers_change_the_learning_rate(local, schedule):
    lrs = {"a": 0.1, "b": 0.4}
    tables = [make(local, name=name, optimizer=Adagrad(lr=lr)) for name, lr in lrs.items()]
    ours = nn.ModuleList(map(Embedding, tables))
    theirs = nn.ModuleList(nn.Embedding.from_pretrained(torch.Tensor(T), False) for _ in lrs)
    groups = [{"params": t.weight, "lr": lr} for t, lr in zip(theirs, lrs.values(), strict=True)]
    for layers, optimizer in (ours, Optimizer(ours)), (theirs, torch.optim.Adagrad(groups)):
        scheduler = schedule(optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            (layers[0](ONE) * layers[1](ONE)).sum().backward()
            optimizer.step()
            scheduler.step()
    for table, twin in zip(tables, theirs, strict=True):
        assert_close(table, twin.weight)


def test_a_state_dict_restores_the_learning_rates(model, table, tmp_path):
    torch.save(Optimizer(model, lr=0.25).state_dict(), tmp_path / "state.pt")
    optimizer = Optimizer(model)
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt"))
    model(ONE).backward()
    optimizer.step()
    assert table[1].tolist() == [2.75, 3.75]


def test_a_rejected_step_changes_no_table(local, table):
    other = make(local, name="other")
    layers = nn.ModuleList([Embedding(table), Embedding(other)])
    optimizer = Optimizer(layers)
    (layers[0](ONE) + layers[1](ONE) * torch.inf).sum().backward()
    with pytest.raises(InvalidRequest, match="finite"):
        optimizer.step()
    assert rows_of(table) == rows_of(other) == T
    optimizer.zero_grad()
    layers[0](ONE).sum().backward()
    optimizer.step()
    assert rows_of(table) == STEPPED


def test_a_rejected_step_can_be_taken_again(local, model, table):
    optimizer = Optimizer(model)
    model(ONE).backward()
    local.drop_table("T")
    with pytest.raises(hotrows.NotFound):
        optimizer.step()
    make(local)
    optimizer.step()
    assert rows_of(table) == STEPPED


def halve(parameters):
    for parameter in parameters:
        parameter.grad /= 2


@pytest.mark.parametrize(
    "change",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 2.5),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 2, norm_type="inf"),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 2),
        halve,
        lambda parameters: [parameter.grad.data.clamp_(-2, 2) for parameter in parameters],
    ],
    ids=["norm", "max-norm", "value", "halve", "data"],
)
def test_clipping_warns_that_it_misses_the_tables(model, table, device, change):
    model.to(torch_device(device))
    model(ONE).backward()
    with pytest.warns(UserWarning, match="leaves those of hotrows tables as they are"):
        change(model.parameters())
    assert model[1].weight.grad.max().item() == pytest.approx(2, abs=1e-5)
    change(model[1].parameters())  # With no warning.
    Optimizer(model).step()
    assert rows_of(table) == STEPPED


def test_the_optimizer_rejects_invalid_arguments(model, remote):
    with pytest.raises(InvalidRequest, match="the model itself, not a generator"):
        Optimizer(model.parameters())
    with pytest.raises(InvalidRequest, match="has no hotrows.torch"):
        Optimizer(model[1])
    with pytest.raises(InvalidRequest, match="lr must be"):
        Optimizer(model, lr=-1)
    with pytest.raises(InvalidRequest, match="different servers"):
        Optimizer(nn.ModuleList([model, Embedding(make(remote))]))
    optimizer = Optimizer(model)
    with pytest.raises(InvalidRequest, match="takes no more"):
        optimizer.add_param_group({"params": model[1].parameters()})
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(InvalidRequest, match="sets 'weight_decay'"):
        optimizer.step()


def test_a_table_of_zeros_gives_a_warning(local):
    table = local.create_table("zeros", dim=2, num_rows=4)
    with pytest.warns(UserWarning, match="'zeros' is empty.*may never learn") as caught:
        Optimizer(Embedding(table))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        Optimizer(Embedding(table).requires_grad_(False))
        Optimizer(Embedding(local.create_table("n", dim=2, num_rows=4, init=hotrows.Normal(1))))
        table.put([3], [[0, 1]])
        Optimizer(Embedding(table))


@pytest.mark.parametrize("cleared", [False, True])
@pytest.mark.parametrize(("forgotten", "passes"), [("Optimizer", 5), ("copy", 5), ("step", 1000)])
def test_gradients_that_nothing_applies_give_a_warning(model, forgotten, passes, cleared):
    if forgotten != "Optimizer":
        Optimizer(model)
    if forgotten == "copy":
        model = copy.deepcopy(model)
    for _ in range(passes - 1):
        (model(ONE) + model(ONE)).backward()
        if cleared:
            model.zero_grad()
    with pytest.warns(UserWarning, match=f"{passes} backward passes have reached table 'T'"):
        model(ONE).backward()


def test_an_optimizer_copied_with_its_model_stays_registered(model, table):
    model, optimizer = copy.deepcopy((model, Optimizer(model)))
    for _ in range(8):
        (model(ONE) / 8).backward()
    optimizer.step()
    assert rows_of(table) == STEPPED
