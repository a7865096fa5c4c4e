"""These tests load a `dense.nn.Sequential` as a model."""

import numpy as np
import pytest
from run_support import error_message

from hotrows_server.dense import nn


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def statistics(channels):
    return *random(3, channels), 1 + random(channels) ** 2


SEQUENTIALS = {
    "linear": (
        [nn.Linear(random(5, 4), random(5)), nn.ReLU(), nn.Linear(random(2, 5)), nn.Sigmoid()],
        None,
        [(3, 4), (2, 6, 4)],
    ),
    "image": (
        [
            nn.Sequential(
                nn.Conv(random(6, 2, 3, 3), random(6), padding=[(1, 0), 1], groups=2),
                nn.BatchNorm(*statistics(6)),
                nn.Tanh(),
            ),
            nn.MaxPool(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(random(3, 96)),
        ],
        ("batch", 4, None, None),
        [(1, 4, 8, 8), (3, 4, 8, 7)],
    ),
    "pool-first": (
        [nn.AveragePool(3, stride=2, padding=1), nn.Conv(random(2, 3, 2), dilation=2)],
        ("batch", 3, None),
        [(2, 3, 11)],
    ),
    "pool-alone": ([nn.MaxPool((1, 2, 2))], ("batch", *[None] * 4), [(2, 1, 3, 4, 4)]),
    "flatten-first": ([nn.Flatten(), nn.BatchNorm(*statistics(6))], None, [(4, 2, 3)]),
    "empty": ([], None, [(2, 3)]),
}


@pytest.mark.parametrize("name", SEQUENTIALS)
def test_a_sequential_gives_what_it_does_when_called(local, name):
    layers, declared, shapes = SEQUENTIALS[name]
    model = local.load_model("m", prepare := nn.Sequential(*layers))
    assert model.info().inputs == {"input": ("float32", declared)}
    for shape in shapes:
        out = model.run({"input": random(*shape)})["output"]
        np.testing.assert_allclose(out, prepare(random(*shape)).numpy(), rtol=1e-4, atol=1e-4)


def test_a_sequential_keeps_the_dtype_of_its_weights(local):
    x, w = np.float32([[1, 2, 3], [4, 5, 6]]), np.arange(6, dtype=np.float16).reshape(3, 2)
    model = local.load_model("m", nn.Sequential(nn.Linear(w.T)))
    out = model.run({"input": x})["output"]
    assert (out.dtype, out.tolist()) == (np.float16, (x @ w).tolist())


def test_a_sequential_that_cannot_be_a_model(local):
    assert "its MaxPool moves over; give its size" in error_message(
        local, nn.Sequential(nn.MaxPool(2))
    )
    flat = nn.Sequential(nn.MaxPool((2,)), nn.Flatten(), nn.MaxPool((2,)))
    assert "layer 2, MaxPool takes [batch, channels]" in error_message(local, flat)


def test_a_batch_norm_after_a_linear_is_by_the_second_axis_at_any_rank(local):
    norm = nn.BatchNorm([1.0, 10], [0.0, 0], [0.0, 0], [1.0, 1], eps=0)
    model = local.load_model("m", nn.Sequential(nn.Linear(np.eye(2)), norm))
    assert model.run({"input": np.ones((1, 2, 2))})["output"].tolist() == [[[1, 1], [10, 10]]]
    assert model.run({"input": np.ones((1, 2))})["output"].tolist() == [[1, 10]]


def test_a_sequential_whose_layers_do_not_fit_together(local):
    first, second = nn.Linear(np.ones((3, 4))), nn.Linear(np.ones((3, 5)))
    message = error_message(local, nn.Sequential(first, second))
    assert "'layer 1', Gemm: it cannot take shapes [..., 3] and [3, 5]" in message
    assert "'layer 2', Gemm" in error_message(local, nn.Sequential(first, nn.ReLU(), second))
    conv = nn.Conv(random(3, 2, 1))
    assert "'layer 1', Conv" in error_message(local, nn.Sequential(conv, conv))
