"""These tests cover layers over keyed tables, and over tables that cannot be trained."""

import warnings

import pyarrow as pa
import pytest
import torch
from torch import nn

import hotrows
from hotrows import SGD, InvalidRequest
from hotrows.torch import Embedding, EmbeddingBag, Optimizer
from support import T, make, rows_of
from torch_support import torch_device

ONES = hotrows.Uniform(1, 1)


@pytest.fixture(params=["local", "remote"])
def db(request, device):
    return request.getfixturevalue(request.param)


def test_a_key_is_created_by_its_first_step(db, device):
    table = db.create_table("keyed", dim=2, key_type="uint64", init=ONES, optimizer=SGD(lr=0.25))
    layer = Embedding(table)
    optimizer, on = Optimizer(layer), torch_device(device)
    signed = layer(torch.tensor([-1, 2**62], device=on))
    unsigned = layer(torch.tensor([2**64 - 1], dtype=torch.uint64).to(on))
    listed = layer([2**64 - 1, 7])
    assert signed.tolist() == [[1, 1], [1, 1]] and len(table) == 0
    for output in signed, unsigned, listed:
        output.sum().backward()
    optimizer.step()
    assert layer.num_embeddings is None and len(table) == 3
    assert table[[2**64 - 1, 2**62, 7]].tolist() == [[0.25, 0.25], [0.75, 0.75], [0.75, 0.75]]


@pytest.mark.parametrize(
    ("key_type", "padding", "a", "b"),
    [("int64", -1, 5, 2**40), ("uint64", 2**64 - 1, 5, 2**63), ("string", "", "ice cap", "мир")],
    ids=["int64", "uint64", "string"],
)
def test_padding_is_zeros_and_never_becomes_a_key(db, key_type, padding, a, b):
    table = db.create_table("keyed", dim=1, key_type=key_type, init=ONES, optimizer=SGD(lr=0.25))
    layer, bag = Embedding(table, padding_idx=padding), EmbeddingBag(table, padding_idx=padding)
    rows, pooled = layer([[a, padding]]), bag([[a, padding, b], [padding], []])
    assert rows.tolist() == [[[1], [0]]] and pooled.tolist() == [[1], [0], [0]]
    (rows.sum() + pooled.sum()).backward()
    Optimizer(nn.ModuleList([layer, bag])).step()
    assert len(table) == 2 and table[[a, b]].tolist() == [[0.625], [0.875]]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("key_type", "a", "b"), [("int64", 5, 2**40), ("string", "ice", "мир")])
def test_a_layer_accepts_a_column_of_bags(db, key_type, a, b):
    table = db.create_table("keyed", dim=2, key_type=key_type)
    table.put([a, b], T[:2])
    layer = EmbeddingBag(table, mode="sum")
    for column in (pa.array, lambda bags: pa.chunked_array([bags[:2], bags[2:]])):
        ids, weights = column([[a, b], [], [b]]), column([[1.0, 2.0], [], [4.0]])
        assert layer(ids).tolist() == table.pool(ids).rows.tolist() == [[4, 6], [0, 0], [3, 4]]
        assert layer(ids, per_sample_weights=weights).tolist() == [[7, 10], [0, 0], [12, 16]]


def test_layers_accept_string_keys(db):
    table = db.create_table("words", dim=2, key_type="string", optimizer=SGD(lr=1))
    table.put(["a", "b"], T[:2])
    bag = EmbeddingBag(table, mode="sum")
    weights = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    assert Embedding(table)("b").tolist() == [3, 4]
    pooled = bag(["a", "b", "new"], torch.tensor([0, 2]), weights)
    assert pooled.tolist() == [[7, 10], [0, 0]]
    (pooled.sum() + bag([["a"]]).sum() + bag([["a"], []]).sum() + bag([[]]).sum()).backward()
    Optimizer(bag).step()
    assert weights.grad.tolist() == [3, 7, 0]
    assert table[["a", "b", "new"]].tolist() == [[-2, -1], [1, 2], [-4, -4]]
    with pytest.raises(InvalidRequest, match="keys are strings"):
        bag(torch.tensor([[1]]))
    with pytest.raises(InvalidRequest, match="padding_idx must be one too"):
        Embedding(table, padding_idx=0)


def test_an_empty_keyed_table_of_zeros_gives_a_warning(local):
    table = local.create_table("zeros", dim=2)
    with pytest.warns(UserWarning, match="'zeros' is empty.*may never learn"):
        Optimizer(Embedding(table))
    table.put([1], [[1, 2]])
    with warnings.catch_warnings(action="error"):
        Optimizer(Embedding(table))


def test_an_int8_table_serves_only_frozen_layers(local):
    packed, table = make(local, name="packed", dtype="int8"), make(local, optimizer=SGD(lr=1))
    layers = nn.ModuleList([Embedding(packed), Embedding(table)])
    with pytest.raises(InvalidRequest, match="'packed' is int8, which cannot be trained"):
        Optimizer(layers)
    layers[0].requires_grad_(False)
    optimizer, before = Optimizer(layers), rows_of(packed)
    (layers[0](0) * layers[1](1)).sum().backward()
    optimizer.step()
    assert rows_of(packed) == before and table[1].tolist() == pytest.approx([2, 2], abs=0.02)
