"""These tests check matrix multiplication, with its fused bias and activation."""

import math

import ml_dtypes
import numpy as np
import pytest
from dense_support import FLOATS, assert_near, broadcastable, calls, pair, some_shape, wide

from hotrows import InvalidRequest
from hotrows_server import dense

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products_of_any_shape_and_strides(put_any, dtype):
    rng = np.random.default_rng(0)
    for _ in range(80):
        batch, (m, k, n) = some_shape(rng, (0, 3), 12), some_shape(rng, (3, 4), 10**6)
        shapes = [(*broadcastable(rng, batch), m, k), (*broadcastable(rng, batch), k, n)]
        shapes = [(k,) if rng.random() < 0.1 else shape for shape in shapes]
        (a, left), (b, right) = (pair(rng, put_any, shape, dtype) for shape in shapes)
        assert_near(a @ b, wide(left) @ wide(right), dtype, atol=2e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_bias_and_activation(put_any, dtype, activation):
    rng = np.random.default_rng(1)
    for batch, m, k, n in [
        ((), 3, 13, 5),
        ((), 64, 32, 128),
        ((3,), 17, 8, 24),
        ((), 4, 0, 3),
        ((), 400, 300, 530),
    ]:
        shapes = [(*batch, m, k), (*batch, k, n), (n,)]
        (a, left), (b, right), (bias, added) = (pair(rng, put_any, s, dtype) for s in shapes)
        for given, exact in [(bias, wide(added)), (None, 0)]:
            expected = ACTIVATIONS[activation](wide(left) @ wide(right) + exact)
            ours = dense.matmul(a, b, bias=given, activation=activation)
            # Some of cuBLASLt's kernels round to 16 bits before GELU as well as after.
            slack = float(ml_dtypes.finfo(dtype).eps) if activation == "gelu" else 0
            assert_near(ours, expected, dtype, 2 if slack else 1, 2e-4 + slack)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_fused_relu_keeps_nan(put_any, dtype):
    a = np.ones((64, 64), dtype)
    a[0, 0] = np.nan
    product = dense.matmul(put_any(a), np.ones((64, 64)), activation="relu").astype("float32")
    assert np.isnan(product.numpy()).any(1).tolist() == [True] + [False] * 63


def test_float32_is_not_rounded_to_tf32(put_any):
    for side in (64, 1024):
        product = put_any(np.full((side, side), 2049, np.float32)) @ put_any(
            np.eye(side, dtype=np.float32)
        )
        assert (product.numpy() == 2049).all()


def test_tf32_is_used_on_request(gpu):
    a, eye = dense.array(np.full((1024, 1024), 2049.0), device=gpu), np.eye(1024)
    assert set(np.unique(dense.matmul(a, eye, tf32=True))) <= {2048, 2050}
    assert set(np.unique(a @ eye)) == {2049}  # TF32 and float32 must not share a plan.


def test_a_misaligned_bias_is_read_correctly(put_any):
    x, weight = put_any(np.ones((3, 13), np.float16)), put_any(np.ones((5, 13), np.float16))
    bias = put_any(np.arange(6, dtype=np.float16))[1:]
    assert dense.matmul(x, weight.T, bias=bias).tolist() == [[14, 15, 16, 17, 18]] * 3


def test_a_plan_for_aligned_matrices_is_not_used_for_others(put_any):
    values = np.random.default_rng(2).integers(-2, 3, 64 * 64 + 8).astype(np.float16)
    flat = put_any(values)
    for start in (0, 1, 2, 4, 8):
        a, twin = (each[start : start + 64 * 64].reshape(64, 64) for each in (flat, wide(values)))
        assert dense.matmul(a, a, bias=a[0]).tolist() == (twin @ twin + twin[0]).tolist()


def test_sixteen_bit_products_are_summed_in_float32(put_any):
    row = put_any(np.ones((1, 40_000), np.float16))
    assert (row @ row.T).item() == 40_000


def test_a_batch_beyond_a_grids_height(put_any):
    a = put_any(np.arange(70_000 * 2, dtype=np.float32).reshape(-1, 1, 2) % 7)
    assert (a @ a.permute(0, 2, 1)).reshape(-1).tolist() == (a * a).sum((1, 2)).tolist()


def test_cublaslt_does_the_work_and_its_cache_is_bounded(gpu):
    x = dense.array(np.ones((300, 8)), device=gpu)
    before = calls(x, "cuBLASLt"), calls(x, "tiled")
    for rows in [*range(1, 301), 1]:
        assert (x[:rows] @ x[:8].T).sum().item() == 64 * rows
    assert (calls(x, "cuBLASLt"), calls(x, "tiled")) == (before[0] + 301, before[1])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x @ x, r"shapes \(2, 3\) and \(2, 3\) cannot be multiplied"),
        (lambda x: x @ 2, "cannot be multiplied"),
        (lambda x: x.astype("int32") @ x.T, "matmul takes floats, not int32"),
        (lambda x: x @ x.T.astype("float16"), "share a dtype"),
        (lambda x: dense.matmul(x, x.T, bias=[1, 2, 3]), r"the bias must have shape \(2,\)"),
        (lambda x: dense.matmul(x, x.T, activation="swish"), "'relu', 'gelu' or None"),
        (lambda x: dense.matmul(x.numpy(), x.T), "takes a dense.array, not ndarray"),
    ],
)
def test_bad_arguments_give_clear_errors(put, wrong, message):
    with pytest.raises(InvalidRequest, match=message):
        wrong(put(np.ones((2, 3))))
