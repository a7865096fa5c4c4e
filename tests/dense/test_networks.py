"""These tests compare convolution, pooling, normalisation and layers with torch in float64."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dense_support import FLOATS, assert_near, assert_same, calls, pair, some_values, wide

from hotrows import InvalidRequest
from hotrows_server import dense
from hotrows_server.dense import nn
from hotrows_server.dense._networks import convolution


def exact(values):
    return None if values is None else torch.from_numpy(np.array(wide(values)))


def torch_conv(x, w, bias=None, padding=(), **options):
    pads = [side for both in reversed(padding) for side in both]
    conv = getattr(F, f"conv{x.ndim - 2}d")
    return conv(F.pad(exact(x), pads), exact(w), exact(bias), **options).numpy()


def channels_last(put_any, values):
    return put_any(np.moveaxis(values, 1, -1)).permute(0, -1, *range(1, values.ndim - 1))


def some_input(rng, put_any, shape, dtype):
    x, values = pair(rng, put_any, shape, dtype)
    return channels_last(put_any, values) if rng.random() < 0.25 else x, values


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution_matches_torch(put_any, dtype, rank):
    rng = np.random.default_rng(rank)
    for _ in range(15):
        groups, inputs, outputs = (int(rng.choice(n)) for n in ([1, 1, 2, 3], [1, 3, 8], [1, 2, 8]))
        size, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (5, 3, 3))
        padding = [(p, p + int(rng.random() < 0.15)) for p in rng.integers(3, size=rank).tolist()]
        extents = [
            (n - 1) * d + int(rng.integers(1, 9)) for n, d in zip(size, dilation, strict=True)
        ]
        x, values = some_input(
            rng, put_any, (int(rng.integers(1, 4)), groups * inputs, *extents), dtype
        )
        w, weights = pair(rng, put_any, (groups * outputs, inputs, *size), dtype)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        expected = torch_conv(values, weights, **options)
        plain = dense.conv(x, w, **options)
        assert_near(plain, expected, dtype, atol=1e-4)
        bias, added = pair(rng, put_any, (len(w),), dtype)
        assert_same(
            dense.conv(x, w, bias, **options), plain.numpy() + added.reshape(-1, *[1] * rank)
        )


@pytest.mark.parametrize("workspace", [1, 3000, 40_000])
def test_convolution_in_chunks_of_bounded_workspace(monkeypatch, workspace):
    monkeypatch.setitem(convolution._WORKSPACE_BYTES, False, workspace)
    rng = np.random.default_rng(4)
    x, w = some_values(rng, (3, 4, 9, 11), "float32"), some_values(rng, (6, 2, 3, 2), "float32")
    ours = dense.conv(dense.array(x, device="cpu"), w, padding=1, groups=2)
    assert_near(ours, torch_conv(x, w, padding=[(1, 1)] * 2, groups=2), np.float32, atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_borders_of_a_filter_that_is_not_symmetric(put_any, dtype):
    """Small integers make every pixel exact. The sizes are both below and above a tile's."""
    rng = np.random.default_rng(5)
    for height, width, size, padding in [
        (5, 4, (3, 3), [(1, 1), (1, 1)]),
        (66, 66, (3, 3), [(0, 0), (0, 0)]),
        (64, 128, (3, 3), [(1, 1), (1, 1)]),
        (131, 67, (2, 5), [(3, 0), (0, 6)]),
        (70, 129, (7, 7), [(3, 3), (3, 3)]),
        (1, 200, (1, 4), [(0, 0), (2, 1)]),
        (65, 1, (6, 1), [(9, 70), (0, 0)]),
        *((67, 70, (rows, 8 - rows), [(2, 2), (1, 1)]) for rows in (1, 4, 5)),
    ]:
        image = rng.integers(0, 2, (2, 1, height, width)).astype(dtype)
        taps = (np.arange(np.prod(size)).reshape(1, 1, *size) % 9 + 1).astype(dtype)
        x = put_any(image)
        before = calls(x, "direct")
        assert_same(
            dense.conv(x, taps, padding=padding),
            torch_conv(image, taps, padding=padding).astype(dtype),
        )
        assert calls(x, "direct") - before == x.device.startswith("cuda")


def test_depthwise_convolution(put_any):
    rng = np.random.default_rng(6)
    for channels, filters in [(1, 3), (3, 3), (2, 6)]:
        x, w = (
            some_values(rng, (2, channels, 70, 80), "float32"),
            some_values(rng, (filters, 1, 3, 2), "float32"),
        )
        ours = dense.conv(put_any(x), w, groups=channels)
        assert_near(ours, torch_conv(x, w, groups=channels), np.float32, atol=1e-5)


@pytest.mark.parametrize("size", [1, 3])
def test_convolution_is_not_rounded_to_tf32(put_any, size):
    weight = np.zeros((64, 64, size, size), np.float32)
    weight[:, :, size // 2, size // 2] = np.eye(64)
    values = np.full((2, 64, 16, 16), 2049, np.float32)
    for x in (put_any(values), channels_last(put_any, values)):
        assert (dense.conv(x, weight, padding=size // 2).numpy() == 2049).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_convolution_large_enough_for_its_plans_to_be_timed(gpu, dtype):
    rng = np.random.default_rng(7)
    values, w = some_values(rng, (8, 64, 28, 28), dtype), some_values(rng, (64, 64, 3, 3), dtype)
    expected = torch_conv(values, w, padding=[(1, 1)] * 2)
    for x in (
        dense.array(values, device=gpu),
        channels_last(lambda v: dense.array(v, device=gpu), values),
    ):
        before = calls(x, "cuDNN")
        ours = dense.conv(x, w, padding=1)
        assert_near(ours, expected, dtype, atol=1e-3)  # TF32 would be off by 0.02.
        assert_same(dense.conv(x, w, padding=1), ours)
        assert calls(x, "cuDNN") == before + 2
    if dtype == "float32":
        assert 1e-3 < abs(dense.conv(x, w, padding=1, tf32=True).numpy() - expected).max() < 0.2


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_matches_torch(put_any, dtype, rank):
    rng = np.random.default_rng(rank)
    for _ in range(20):
        size, stride = (rng.integers(1, 4, rank).tolist() for _ in range(2))
        padding = [int(rng.integers(n // 2 + 1)) for n in size]
        dilation = rng.choice([1, 1, 1, 2], rank).tolist()
        x, values = some_input(rng, put_any, (2, 3, *rng.integers(5, 11, rank).tolist()), dtype)
        options = {"stride": stride, "padding": padding, "ceil_mode": rng.random() < 0.3}
        largest = getattr(F, f"max_pool{rank}d")(exact(values), size, dilation=dilation, **options)
        assert_same(
            dense.max_pool(x, size, dilation=dilation, **options), largest.numpy().astype(dtype)
        )
        options["count_include_pad"] = rng.random() < 0.5
        mean = getattr(F, f"avg_pool{rank}d")(exact(values), size, **options)
        assert_near(dense.average_pool(x, size, **options), mean.numpy(), dtype, atol=1e-6)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("batch", [1, 2])
def test_pooling_that_torch_lacks_matches_the_reference(put_any, batch, channels):
    rng = np.random.default_rng(0)
    values = some_values(rng, (batch, channels, 9, 8), "float32")
    options = {"stride": 2, "padding": [(0, 2), (1, 0)], "dilation": (2, 1), "ceil_mode": True}
    reference = dense.array(values, device="numpy")
    for x in (put_any(values), channels_last(put_any, values)):
        assert_same(dense.max_pool(x, 3, **options), dense.max_pool(reference, 3, **options))
        for counted in (False, True):
            ours, theirs = (
                dense.average_pool(each, 3, count_include_pad=counted, **options)
                for each in (x, reference)
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_large_windows_and_many_of_them(put_any):
    rng = np.random.default_rng(0)
    for shape, size in [((1, 2, 50, 60), 40), ((1, 1, 1, 70_000), (1, 3))]:
        values = some_values(rng, shape, "float32")
        options = {"stride": 1, "padding": (0, 1)}
        assert_same(
            dense.max_pool(put_any(values), size, **options),
            F.max_pool2d(torch.tensor(values), size, **options),
        )
        ours = dense.average_pool(put_any(values), size, count_include_pad=False, **options)
        theirs = F.avg_pool2d(exact(values), size, count_include_pad=False, **options)
        assert_near(ours, theirs.numpy(), np.float32, atol=1e-6)


def test_a_large_float16_stem_is_as_exact_as_its_dtype(gpu):
    rng = np.random.default_rng(0)
    values, w = (
        some_values(rng, (4, 3, 224, 224), "float16"),
        some_values(rng, (64, 3, 7, 7), "float16"),
    )
    ours = dense.conv(dense.array(values, device=gpu), w, stride=2, padding=3)
    assert_near(ours, torch_conv(values, w, padding=[(3, 3)] * 2, stride=2), np.float16, atol=1e-3)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_pooling_keeps_nan_and_infinity(put_any, dtype):
    values = np.float32([1, np.nan, np.nan, 1, -np.inf, -np.inf, np.inf, 1, -3, -2]).astype(dtype)
    expected = np.float32([np.nan, np.nan, -np.inf, np.inf, -2]).astype(dtype)
    assert_same(dense.max_pool(put_any(values[None, None]), 2)[0, 0], expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(9, 5), (3, 4, 7), (2, 3, 5, 6), (2, 8, 3, 2, 4)], ids=str)
def test_batch_normalisation_matches_torch(put_any, dtype, shape):
    rng = np.random.default_rng(8)
    x, values = some_input(rng, put_any, shape, dtype)
    scale, bias, mean = some_values(rng, (3, shape[1]), "float32")
    variance = rng.uniform(0.1, 2, shape[1]).astype(np.float32)
    stored = F.batch_norm(*map(exact, (values, mean, variance, scale, bias)), eps=1e-3)
    assert_near(
        dense.batch_norm(x, scale, bias, mean, variance, eps=1e-3), stored.numpy(), dtype, 2, 1e-5
    )
    own = F.batch_norm(exact(values), None, None, exact(scale), exact(bias), training=True)
    assert_near(dense.batch_norm(x, scale, bias), own.numpy(), dtype, 2, 1e-5)


def test_batch_statistics_far_from_zero(put_any):
    values = (1000 + np.random.default_rng(9).standard_normal((16, 2, 64))).astype(np.float32)
    own = F.batch_norm(exact(values), None, None, training=True).numpy()
    assert_near(dense.batch_norm(put_any(values), [1, 1], [0, 0]), own, np.float32, atol=2e-3)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
def test_arrays_that_start_one_value_into_their_buffers(put_any, dtype, last):
    def offset(values):
        order = (0, 2, 3, 1) if last and values.ndim == 4 else tuple(range(values.ndim))
        stored = values.transpose(order)
        flat = put_any(np.concatenate([np.zeros(1, values.dtype), stored.reshape(-1)]))
        return flat[1:].reshape(stored.shape).permute(np.argsort(order))

    rng = np.random.default_rng(10)
    x, w = some_values(rng, (2, 16, 16, 16), dtype), some_values(rng, (16, 16, 3, 3), dtype)
    each = rng.uniform(1, 2, 16).astype(np.float32)
    for op in [
        lambda put: dense.conv(put(x), put(w), padding=1),
        lambda put: dense.conv(put(x), put(w[:, :1]), groups=16, stride=2),
        lambda put: dense.max_pool(put(x), 2),
        lambda put: dense.average_pool(put(x), 2),
        lambda put: dense.batch_norm(put(x), *[put(each)] * 2),
        lambda put: dense.batch_norm(put(x), *[put(each)] * 4),
        lambda put: nn.Tanh()(put(x)),
    ]:
        reference = op(lambda values: dense.array(wide(values), device="numpy"))
        assert_near(op(offset), wide(reference.numpy()), dtype, 2, 1e-4)


def test_empty_batches(put_any):
    x, ones = put_any(np.ones((0, 2, 4, 4), np.float32)), np.ones(2)
    assert dense.conv(x, np.ones((3, 2, 3, 3)), np.ones(3)).shape == (0, 3, 2, 2)
    assert dense.max_pool(x, 2).shape == dense.average_pool(x, 2).shape == (0, 2, 2, 2)
    assert dense.batch_norm(x, ones, ones).shape == nn.ReLU()(x).shape == x.shape


def test_cudnn_does_the_work(gpu):
    x, ones = dense.array(np.ones((2, 4, 6, 6)), device=gpu), np.ones(4)
    for op in [
        lambda: dense.conv(x, np.ones((4, 2, 3, 3)), groups=2, dilation=2),
        lambda: dense.conv(x, np.ones((4, 4, 3, 3)), padding=[(0, 1), (1, 0)]),
        lambda: dense.conv(x[:, :, 0], np.ones((4, 4, 3))),
        lambda: dense.conv(x[:, :, None], np.ones((4, 4, 1, 3, 3))),
        lambda: dense.max_pool(x, 2),
        lambda: dense.average_pool(x, 3, padding=1),
        lambda: dense.batch_norm(x, ones, ones),
        lambda: dense.batch_norm(x, ones, ones, ones, ones),
        *(lambda layer=layer: layer()(x) for layer in (nn.ReLU, nn.Sigmoid, nn.Tanh)),
    ]:
        before = calls(x, "cuDNN")
        op()
        assert calls(x, "cuDNN") == before + 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activation_layers(put_any, dtype):
    values = np.float32([np.nan, np.inf, -np.inf, 0, 1e-4, *np.linspace(-12, 12, 995)]).astype(
        dtype
    )
    for layer, function in [
        (nn.ReLU, torch.relu),
        (nn.Sigmoid, torch.sigmoid),
        (nn.Tanh, torch.tanh),
    ]:
        ours = layer()(put_any(values).reshape(25, 40).T).T.reshape(-1)
        assert_near(ours, function(exact(values)).numpy(), dtype, 4)


@torch.no_grad()
def test_a_network_of_every_layer(put_any):
    torch.manual_seed(0)
    t = torch.nn
    conv, norm, grouped = (
        t.Conv2d(3, 8, 3, padding=1),
        t.BatchNorm2d(8),
        t.Conv2d(8, 6, 2, 2, groups=2, bias=False),
    )
    first, last = t.Linear(24, 10), t.Linear(10, 4)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 2)
    theirs = t.Sequential(
        conv,
        norm,
        t.ReLU(),
        t.MaxPool2d(3, 2, 1),
        grouped,
        t.AvgPool2d(2),
        t.Flatten(),
        first,
        t.Tanh(),
        last,
        t.Sigmoid(),
    ).eval()
    ours = nn.Sequential(
        nn.Conv(conv.weight, conv.bias, padding=1),
        nn.BatchNorm(norm.weight, norm.bias, norm.running_mean, norm.running_var),
        nn.ReLU(),
        nn.MaxPool(3, stride=2, padding=1),
        nn.Sequential(nn.Conv(grouped.weight, stride=2, groups=2), nn.AveragePool(2), nn.Flatten()),
        nn.Linear(first.weight, first.bias),
        nn.Tanh(),
        nn.Linear(last.weight, last.bias),
        nn.Sigmoid(),
    )
    x = torch.randn(5, 3, 16, 16)
    for network in (ours, pickle.loads(pickle.dumps(ours))):
        out = network(given := put_any(x.numpy()))
        assert out.device == given.device
        np.testing.assert_allclose(out, theirs(x), atol=1e-5)
    sequences = torch.randn(2, 3, 24)
    np.testing.assert_allclose(
        nn.Linear(first.weight, first.bias)(put_any(sequences.numpy())), first(sequences), atol=1e-5
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            lambda x: dense.conv(x, np.ones((4, 3, 3, 3))),
            r"weights of shape \(4, 3, 3, 3\) do not suit",
        ),
        (lambda x: dense.conv(x, np.ones((3, 1, 3, 3)), groups=2), "as many filters in each group"),
        (
            lambda x: dense.conv(x, np.ones((4, 2, 5, 5))),
            r"spans \(5, 5\) does not fit in \(4, 4\)",
        ),
        (lambda x: dense.conv(x, np.ones((4, 2, 1, 1)), [1]), r"the bias must have shape \(4,\)"),
        (
            lambda x: dense.conv(x, np.ones((4, 2, 1, 1)), stride=0),
            "strides must be 2 integers from 1",
        ),
        (
            lambda x: dense.conv(x, np.ones((4, 2, 1, 1)), padding=-1),
            "padding must be 2 integers from 0",
        ),
        (lambda x: dense.conv(x[0, 0], np.ones((1, 1))), "1 to 3 more axes"),
        (lambda x: dense.max_pool(x, 2, padding=2), "must be less than the window"),
        (lambda x: dense.max_pool(x, (2, 2, 2)), "size must be 2 integers"),
        (lambda x: dense.batch_norm(x, [1], [1]), r"the scale must have shape \(2,\)"),
        (lambda x: dense.batch_norm(x, [1, 1], [1, 1], [0, 0]), "both the mean and the variance"),
        (
            lambda x: nn.Sequential(nn.Flatten(), nn.Linear(np.ones((3, 5))))(x),
            r"layer 1, Gemm: .*\(1, 32\)",
        ),
        (lambda x: nn.Linear(3, 4), "Linear takes a weight of .outputs, inputs."),
        (lambda x: nn.Sequential([nn.ReLU()]), "number 0 is a list"),
        (lambda x: nn.ReLU()(dense.Tensor(x)), "layers are for inference"),
    ],
)
def test_bad_arguments_give_clear_errors(put, wrong, message):
    with pytest.raises(InvalidRequest, match=message):
        wrong(put(np.ones((1, 2, 4, 4))))
