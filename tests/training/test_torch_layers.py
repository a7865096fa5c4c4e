"""These tests check that the layers match torch's own, in the forward and the backward pass."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import hotrows
from hotrows import SGD, InvalidRequest
from hotrows.torch import Embedding, EmbeddingBag, Optimizer, fetch
from support import T, make, metric, need_gpu, rows_of, until
from torch_support import assert_close, need_torch_gpu, torch_device, version

ROWS = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
ROWS[2] = 0  # For padding.
IDS = [2, 5, 5, 9, 0, 2, 7, 5]


@pytest.fixture(params=["local", "remote"])
def db(request, device):
    return request.getfixturevalue(request.param)


def assert_twins(db, device, kind, arguments, **options):
    """Compare with torch's layer: the output, the weights' gradient, and the rows after a step."""
    table = make(db, ROWS, optimizer=SGD(lr=0.5))
    ours = kind(table, **options).to(torch_device(device))
    theirs = getattr(nn, kind.__name__).from_pretrained(torch.tensor(ROWS), False, **options)
    seen = []
    for layer, optimizer, on in (
        (ours, Optimizer(ours), torch_device(device)),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.5), "cpu"),
    ):
        given = [each if each is None else copy.deepcopy(each).to(on) for each in arguments]
        learned = [each for each in given if each is not None and each.requires_grad]
        for each in learned:
            each.retain_grad()
        output = layer(*given)
        (output * torch.arange(output.numel(), device=on).view(output.shape).cos()).sum().backward()
        optimizer.step()
        with torch.no_grad():
            seen.append([output, layer(*given), *(each.grad for each in learned)])
    torch.testing.assert_close(*seen, check_device=False)
    assert_close(table, theirs.weight)


@pytest.mark.parametrize("padding_idx", [None, 2, -8])
@pytest.mark.parametrize(
    "ids",
    [
        torch.tensor(IDS),
        torch.tensor(IDS, dtype=torch.int32).view(2, 2, 2),
        torch.tensor(IDS).view(2, 4).T,
        torch.tensor(5),
        torch.tensor(2),
        torch.zeros(3, 0, dtype=torch.int64),
    ],
    ids=["flat", "int32-cube", "strided", "scalar", "scalar-padding", "empty"],
)
def test_embedding_matches_torch(db, device, ids, padding_idx):
    assert_twins(db, device, Embedding, [ids], padding_idx=padding_idx)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode", [{}, {"mode": "sum"}, {"mode": "max"}], ids=["mean", "sum", "max"])
@pytest.mark.parametrize(
    ("ids", "offsets", "last"),
    [
        (IDS, [0, 0, 1, 4, 4, 8], False),
        (IDS, [0, 1, 4, 8], True),
        ([IDS[:4], IDS[4:]], None, False),
        ([IDS[:4], IDS[4:]], None, True),
        ([], [0, 0], False),
    ],
    ids=["offsets", "last-offset", "2d", "2d-last-offset", "no-ids"],
)
def test_embedding_bag_matches_torch(db, device, ids, offsets, last, mode, padding_idx):
    arguments = [torch.tensor(ids, dtype=torch.int64), offsets and torch.tensor(offsets)]
    options = {"include_last_offset": last, "padding_idx": padding_idx, **mode}
    assert_twins(db, device, EmbeddingBag, arguments, **options)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("shape", [(8,), (2, 4)])
def test_per_sample_weights_match_torch(db, device, shape, learned, padding_idx):
    weights = torch.linspace(-1, 2, 8).view(shape).requires_grad_(learned)
    offsets = torch.tensor([0, 1, 1, 6]) if len(shape) == 1 else None
    arguments = [torch.tensor(IDS).view(shape), offsets, weights]
    assert_twins(db, device, EmbeddingBag, arguments, mode="sum", padding_idx=padding_idx)


def test_a_frozen_bag_still_gives_its_weights_a_gradient(local):
    table = make(local)
    bag = EmbeddingBag(table, mode="sum").requires_grad_(False)
    weights = torch.ones(1, 2, requires_grad=True)
    bag(torch.tensor([[0, 3]]), per_sample_weights=weights).sum().backward()
    Optimizer(bag).step()
    assert weights.grad.tolist() == [[3, 15]] and rows_of(table) == T


def test_weights_in_a_tensor_for_each_bag_get_their_gradients(local):
    bag = EmbeddingBag(make(local), mode="sum")
    weights = [torch.ones(size, requires_grad=True) for size in (2, 1)]
    bag([[0, 1], [3]], per_sample_weights=weights).sum().backward()
    assert [each.grad.tolist() for each in weights] == [[3, 7], [15]]


def test_bags_may_be_lists_or_jagged_tensors(local):
    bag = EmbeddingBag(make(local), mode="sum")
    ids, weights = [[0, 1], [], [3]], [[2.0, 1.0], [], [0.5]]

    def jagged(bags, dtype):
        return torch.nested.nested_tensor(
            [torch.tensor(bag, dtype=dtype) for bag in bags], layout=torch.jagged
        )

    for given in (ids, None, weights), (jagged(ids, torch.int64), None, jagged(weights, None)):
        assert bag(given[0]).tolist() == [[4, 6], [0, 0], [7, 8]]
        assert bag(*given).tolist() == [[5, 8], [0, 0], [3.5, 4]]
    assert bag([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[0, 1]], {}, r"shape \(2,\) and no offsets"),
        ([[[0, 1]], [0]], {}, r"shape \(1, 2\) and offsets"),
        ([[0, 1], [1]], {}, "start with 0"),
        ([[0, 1, 2], [0, 2, 1]], {}, "decrease at position 2"),
        ([[0, 1], [0, 3]], {}, "offset 3 at position 1 is past the 2 ids"),
        ([[0, 1], [[0]]], {}, "offsets must be 1-D"),
        ([[0, 1], [0, 1]], {"include_last_offset": True}, "must end with 2"),
        ([[0, 1], [0.0]], {}, "offsets must be integers"),
        ([[0.0, 1.0], [0]], {}, "ids must be integers"),
        ([[1, 4], [0]], {}, "id 4 at position 1"),
        ([[0, 1], [0], [1.0, 1.0]], {}, "need mode 'sum', not 'mean'"),
        ([[0, 1], [0], [1.0]], {"mode": "sum"}, r"per_sample_weights have shape \(1,\)"),
    ],
)
def test_bad_bags_get_specific_errors(local, arguments, options, message):
    with pytest.raises(InvalidRequest, match=message):
        EmbeddingBag(make(local), **options)(*map(torch.tensor, arguments))


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_unsupported_layer_features_are_rejected(local, kind):
    table = make(local)
    for option, value in ("max_norm", 1.0), ("scale_grad_by_freq", True), ("padding_idx", 4):
        with pytest.raises(InvalidRequest, match=option):
            kind(table, **{option: value})
    for sizes, named in ([4], {}), ([4, 2], {}), ([], {"num_embeddings": 4, "embedding_dim": 2}):
        with pytest.raises(InvalidRequest, match="takes a table.*not 4"):
            kind(*sizes, **named)
    with pytest.raises(InvalidRequest, match="table.put"):
        kind.from_pretrained(torch.ones(4, 2), freeze=False)
    assert kind(table=table).table is table
    with pytest.raises(InvalidRequest, match="asyncio"):
        kind(hotrows.aio.Table(None, "T"))
    with pytest.raises(AttributeError, match="layer.table"):
        _ = kind(table).weight
    for capture in torch.jit.trace, torch.export.export:
        with pytest.raises(InvalidRequest, match="traced or exported"):
            capture(kind(table), (torch.tensor([[0]]),))


def test_an_unknown_mode_is_rejected(local):
    with pytest.raises(InvalidRequest, match="mode must be"):
        EmbeddingBag(make(local), mode="min")


def test_a_padding_row_that_is_not_zeros_gives_a_warning(local):
    with pytest.warns(UserWarning, match="padding reads as row 1") as caught:
        layer = Embedding(make(local), padding_idx=1)
    assert caught[0].filename == __file__
    assert layer(torch.tensor([1])).tolist() == [T[1]]


def test_outputs_take_the_modules_dtype_and_in_place_ops(local):
    table = make(local, optimizer=SGD(lr=1))
    layer = Embedding(table).bfloat16()
    output = layer(torch.tensor([1])).mul_(2)
    assert output.dtype == torch.bfloat16 and output.tolist() == [[6, 8]]
    output.sum().backward()
    Optimizer(layer).step()
    assert table[1].tolist() == [1, 2]


def test_inputs_may_be_refilled_before_the_step(db):
    table = make(db, optimizer=SGD(lr=1))
    bag = EmbeddingBag(table, mode="sum")
    ids, offsets, weights = torch.tensor([0, 1]), torch.tensor([0, 1]), torch.tensor([1.0, 2.0])
    grads = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    bag(ids, offsets, weights).backward(grads)
    for buffer in ids, offsets, weights, grads:
        buffer.zero_()
    Optimizer(bag).step()
    assert rows_of(table) == [[0, 2], [3, 2], *T[2:]]


def test_fetch_is_one_request(remote, server):
    users, items = Embedding(make(remote, name="users")), EmbeddingBag(make(remote, name="items"))
    calls = [(users, torch.tensor([1])), (items, torch.tensor([0, 3]), torch.tensor([0]))]
    before = metric(server, "hotrows_batch_requests_sum", kind="read")
    outputs = fetch(calls)
    until(lambda: metric(server, "hotrows_batch_requests_sum", kind="read") > before)
    assert metric(server, "hotrows_batch_requests_sum", kind="read") == before + 1
    assert [output.tolist() for output in outputs] == [[[3, 4]], [[4, 5]]]
    assert all(output.requires_grad for output in outputs)


def test_fetch_rejects_invalid_calls(local, remote):
    here, there = Embedding(make(local)), Embedding(make(remote))
    assert fetch([]) == []
    with pytest.raises(InvalidRequest, match="different servers"):
        fetch([(here, [0]), (there, [0])])
    with pytest.raises(InvalidRequest, match="a hotrows layer and then its arguments"):
        fetch([(nn.Embedding(4, 2), [0])])
    with pytest.raises(InvalidRequest, match="1,?024"):
        fetch([(there, [0])] * 1025)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_fetch_rejects_to_skip_a_forward(local, kind):
    class Plain(kind):
        def __init__(self, rows):
            super().__init__(make(local, rows))

    class Forward(kind):
        def forward(self, input):
            return super().forward(input) * 10

    class Called(kind):
        def __call__(self, input):
            return super().__call__(input) * 10

    plain, ids = Plain(T), torch.tensor([[1]])
    patched = kind(plain.table)
    patched.forward = lambda input: kind.forward(patched, input) * 10
    for layer in Forward(plain.table), Called(plain.table), patched:
        assert layer(ids).flatten().tolist() == [30, 40]
        with pytest.raises(InvalidRequest, match=f"skip the forward.*{type(layer).__name__}"):
            fetch([(plain, ids), (layer, ids)])
    assert fetch([(plain, ids)])[0].flatten().tolist() == [3, 4]


def test_a_state_dict_holds_the_dense_part_alone(local):
    table = make(local)
    saved, loaded = (nn.Sequential(Embedding(table), nn.Linear(2, 1)) for _ in range(2))
    assert list(saved.state_dict()) == ["1.weight", "1.bias"]
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded(torch.tensor([1])), saved(torch.tensor([1])))


def test_a_checkpoint_of_torchs_layer_points_to_put(local):
    old = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1))
    table, state = make(local), old.state_dict()
    model = nn.Sequential(Embedding(table), nn.Linear(2, 1))
    advice = r"pop\('0.weight'\).*table.put"
    with pytest.warns(UserWarning, match=advice), pytest.raises(RuntimeError, match="Unexpected"):
        model.load_state_dict(state)
    with pytest.warns(UserWarning, match=advice):
        assert model.load_state_dict(state, strict=False).unexpected_keys == ["0.weight"]
    weight = state.pop("0.weight")
    table.put(torch.arange(len(weight)), weight)
    model.load_state_dict(state)
    assert torch.equal(model(torch.arange(4)), old(torch.arange(4)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_shares_the_table_but_no_gradients(db, clone):
    table = make(db, optimizer=SGD(lr=1))
    layer = Embedding(table)
    optimizer = Optimizer(layer)
    layer([0]).sum().backward()
    other, its_optimizer = clone((layer, optimizer))
    other([1]).sum().backward()
    its_optimizer.step()
    assert [output.tolist() for output in fetch([(layer, 0), (other, 1)])] == [[1, 2], [2, 3]]


def test_a_compiled_model_trains(local):
    table = make(local, optimizer=SGD(lr=1))
    model = torch.compile(nn.Sequential(EmbeddingBag(table), nn.ReLU()), backend="eager")
    optimizer, before = Optimizer(model), version(table)
    for _ in range(2):
        model(torch.tensor([[2, 3]])).sum().backward()
        optimizer.step()
    assert rows_of(table) == [*T[:2], [4, 5], [6, 7]] and version(table) == before + 2


def test_a_compiled_training_step_trains(local):
    table = make(local, optimizer=SGD(lr=1))
    layer = Embedding(table)
    optimizer = Optimizer(layer)

    @torch.compile(backend="eager")
    def step(ids):
        layer.zero_grad()
        fetch([(layer, ids)])[0].sum().backward()
        optimizer.step()

    layer([0]).sum().backward()
    for _ in range(2):
        step(torch.tensor([1]))
    assert rows_of(table) == [T[0], [1, 2], *T[2:]]


@pytest.mark.parametrize(
    ("layer_on", "ids_on"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
)
def test_cuda_tensors_work_on_a_side_stream(db, layer_on, ids_on):
    need_gpu()
    need_torch_gpu()
    table = make(db, optimizer=SGD(lr=1))
    bag = EmbeddingBag(table).to(layer_on)
    with torch.cuda.stream(torch.cuda.Stream()):
        output = bag(torch.tensor([[0, 3]], device=ids_on))
        assert output.is_cuda and output.tolist() == [[4, 5]]
        output.sum().backward()
        Optimizer(bag).step()
    assert rows_of(table) == [[0.5, 1.5], *T[1:3], [6.5, 7.5]]


def test_the_sdk_does_not_need_torch():
    code = """
import sys, hotrows
assert "torch" not in sys.modules
sys.modules["torch"] = None
import hotrows.torch
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "hotrows.torch needs PyTorch" in done.stderr
