"""These tests check that large kernels are cut into pieces, and that the results stay right.

Most use a small slice. Their values are small integers, whose sums are exact in any order.
"""

import copy
from collections import Counter

import numpy as np
import pytest
from run_support import RANDOM, parsed, runner_of

from hotrows import Lookup
from hotrows_server import dense
from hotrows_server._models import compute, slicing
from hotrows_server.dense import _onnx
from hotrows_server.dense._array import Array, empty, upload
from hotrows_server.dense._backends import Backend, backend_of, open_backend
from hotrows_server.dense._dry_run import DryRunDevice, DryRunLimits
from hotrows_server.dense._networks import convolution, normalisation, pooling
from support import make, need_gpu

DTYPES = [np.float32, np.float16]


def integers(*shape, dtype=np.float32):
    return RANDOM.integers(-2, 3, shape).astype(dtype)


class CountedKernels:
    """`CountedKernels` passes calls on, and counts those that are not declined."""

    def __init__(self, kernels):
        self._kernels, self.counts = kernels, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._kernels, name)(*arguments)
            self.counts[name] += result is not False
            return result

        return call


@pytest.fixture(scope="module", params=["cpu", "cuda", "cuda-bare"])
def backend(request):
    if request.param != "cpu":
        need_gpu()
    return open_backend(0, libraries=()) if "bare" in request.param else backend_of(request.param)


def run_sliced(backend, function, *arrays):
    """Return a function's result on a sliced backend, and how often each kernel ran."""
    counted = copy.copy(backend)
    counted.kernels = CountedKernels(backend.kernels)
    cut = slicing.sliced(counted)
    return function(*(upload(cut, each) for each in arrays)).numpy(), counted.kernels.counts


def on_cpu(function, *arrays):
    return function(*(dense.array(each, device="cpu") for each in arrays)).numpy()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("batch", "rows", "pieces"), [(1, 513, 3), (3, 257, 6), (7, 5, 4)])
def test_a_matmul_is_cut_by_matrices_and_rows(
    backend, monkeypatch, dtype, transposed, batch, rows, pieces
):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 256 * 128 * 32)
    a, b = integers(batch, rows, 19, dtype=dtype), integers(batch, 19, 33, dtype=dtype)
    bias = integers(33, dtype=dtype)

    def product(a, b, bias):
        a = a.permute(0, 2, 1).copy().permute(0, 2, 1) if transposed else a
        return dense.matmul(a, b, bias=bias, activation="relu")

    result, counts = run_sliced(backend, product, a, b, bias)
    np.testing.assert_array_equal(result, np.maximum(a @ b + bias, 0))
    assert counts["matmul"] == pieces and counts["synchronize"] >= pieces - 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_deep_matmul_is_cut_along_its_depth(backend, monkeypatch, dtype, activation):
    monkeypatch.setattr(slicing, "_MAX_DEPTH", 16)
    arrays = [integers(*shape, dtype=dtype) for shape in [(2, 3, 50), (2, 50, 5), (5,)]]

    def product(a, b, bias):
        return dense.matmul(a, b, bias=bias, activation=activation)

    result, counts = run_sliced(backend, product, *arrays)
    np.testing.assert_allclose(result, on_cpu(product, *arrays), rtol=1e-3, atol=1e-5)
    assert counts["matmul"] == 4


def test_the_partial_sums_of_a_deep_16_bit_matmul_stay_in_float32(local):
    row = np.ones(2**19 + 1, np.float16)
    signs = np.where(np.arange(len(row)) <= 2**18, row, -row)
    assert local.compute("MatMul", row, signs) == 1


class PlannedDevice(DryRunDevice):
    """A `PlannedDevice` lists the (rows, depth, columns) of the matmuls in each slice."""

    def __init__(self):
        super().__init__(DryRunLimits(2**60, 2**60, 2**60))
        self.slices = [[]]

    def matmul(self, out, a, b, *_):
        self.slices[-1].append((*a[3][1:], b[3][2]))

    def synchronize(self):
        self.slices.append([])


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "tf32", "depth", "piece"),
    [
        (np.float32, 0, 2**14, (512, 2**14)),
        (np.float32, 1, 2**14, (2048, 2**14)),
        (np.float16, 0, 2**16, (2048, 2**16)),
        (np.float16, 0, 2**14 - 1, (512, 2**14 - 1)),  # Tensor cores need aligned lines.
        (np.float32, 0, 2**16, (4096, 2048)),  # Whole sums would leave 32 tiles in a slice.
    ],
)
def test_a_slice_of_a_gemm_is_sized_by_the_speed_of_its_dtype(
    transposed, dtype, tf32, depth, piece
):
    cut = slicing.sliced(Backend("dry", device := PlannedDevice()))
    a = empty(cut, (4096, depth), np.dtype(dtype))
    b = a if transposed else empty(cut, (depth, 4096), a.dtype)
    _onnx.find("Gemm").run([a, b], {"transB": transposed, "tf32": tf32})
    count = 4096 * depth // (piece[0] * piece[1])
    assert [each for each in device.slices if each] == [[(*piece, 4096)]] * count


def test_a_product_with_few_tiles_in_a_slice_is_cut_along_its_depth(backend, monkeypatch):
    monkeypatch.setattr(slicing, "_FULL_GPU_DEPTH", 32)
    monkeypatch.setattr(slicing, "_SLICE_WORK", 256 * 128 * 32)
    a, b = integers(200, 100), integers(7, 100)
    result, counts = run_sliced(backend, lambda a, b: a @ b.T, a, b)
    np.testing.assert_array_equal(result, a @ b.T)
    assert counts["matmul"] == 4


def test_a_reduction_is_cut_along_a_kept_axis(backend, monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 4 * 3 * 70 * slicing._VALUE_WORK)
    x = integers(3, 70, 10)
    result, counts = run_sliced(backend, lambda x: x.sum(1), x)
    np.testing.assert_array_equal(result, x.sum(1))
    assert counts["reduce"] == 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("images_in_a_slice", [0.25, 1, 9])
@pytest.mark.parametrize("op", ["convolve", "pool"])
def test_convolution_and_pooling_are_cut_by_images_or_fall_back(
    backend, monkeypatch, dtype, channels_last, images_in_a_slice, op
):
    # An image has an odd number of results, so only every fourth or eighth one is aligned.
    image_work = 7 * 7 * 9 * 3 * (5 + 64 if op == "convolve" else 64)
    monkeypatch.setattr(slicing, "_SLICE_WORK", int(images_in_a_slice * image_work))
    arrays = integers(19, 3, 9, 9, dtype=dtype), integers(5, 3, 3, 3, dtype=dtype)

    def function(x, w):
        x = x.permute(0, 2, 3, 1).copy().permute(0, 3, 1, 2) if channels_last else x
        return convolution.conv(x, w) if op == "convolve" else pooling.max_pool(x, 3, stride=1)

    result, counts = run_sliced(backend, function, *arrays)
    np.testing.assert_array_equal(result, on_cpu(function, *arrays))
    assert counts[op] in ((0, 3) if images_in_a_slice == 9 else (0,))


def test_the_pieces_of_a_convolution_cover_the_batch_at_aligned_addresses(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 9 * 7 * 7 * 27 * (5 + 64))
    pieces = []

    class Device(DryRunDevice):
        def convolve(self, out, x, *_):
            pieces.append((out[1] // (5 * 7 * 7), x[1] // (3 * 9 * 9), out[3][0], x[3][0]))
            return True

        def synchronize(self):
            pieces.append("wait")

    dry = copy.copy(backend_of("cpu"))
    dry.kernels = Device(DryRunLimits(2**30, 2**30, 2**30))
    cut = slicing.sliced(dry)
    convolution.conv(upload(cut, integers(19, 3, 9, 9)), upload(cut, integers(5, 3, 3, 3)))
    assert pieces == [(0, 0, 8, 8), "wait", (8, 8, 8, 8), "wait", (16, 16, 3, 3)]


def test_the_statistics_of_a_long_channel_come_from_reductions(backend, monkeypatch):
    monkeypatch.setattr(slicing, "_MAX_CHANNEL_VALUES", 100)
    arrays = integers(11, 2, 10), integers(2), integers(2)
    result, counts = run_sliced(backend, normalisation.batch_norm, *arrays)
    np.testing.assert_allclose(result, on_cpu(normalisation.batch_norm, *arrays), atol=1e-5)
    assert (counts["normalise"], counts["reduce"]) == (0, 2)


def test_an_ordinary_matmul_is_one_kernel_with_the_same_bits(backend):
    a, b = RANDOM.standard_normal((2, 700, 700), np.float32)
    result, counts = run_sliced(backend, Array.__matmul__, a, b)
    np.testing.assert_array_equal(result, (upload(backend, a) @ upload(backend, b)).numpy())
    assert (counts["matmul"], counts["synchronize"]) == (1, 0)


def test_a_convolution_of_a_million_tiny_planes_avoids_the_direct_kernel(backend):
    x, before = integers(2**20, 1, 1, 1), backend.kernels.calls().get("direct")
    result, _ = run_sliced(backend, convolution.conv, x, np.full((1, 1, 1, 1), 2, np.float32))
    np.testing.assert_array_equal(result, 2 * x)
    assert backend.kernels.calls().get("direct") == before


def test_compute_gives_the_same_result_in_slices(local, monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 2**20)
    monkeypatch.setattr(compute, "MAX_UNSLICED_VALUES", 0)
    rows, ids, weights = integers(9, 8), RANDOM.integers(9, size=1000), integers(8, 6)
    make(local, rows)
    result = local.compute("MatMul", Lookup("T", ids), weights)
    np.testing.assert_array_equal(result, rows[ids] @ weights)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_model_in_slices_replays_with_new_values(local, device, monkeypatch, dtype):
    monkeypatch.setattr(slicing, "_SLICE_WORK", 2**20)
    monkeypatch.setattr(slicing, "_MAX_DEPTH", 256)
    text = """(float[n, 8] x, float[8, 8] w, float[n, 8] rows) => (float[8, 8] y)
        { a = Neg(x)  b = MatMul(a, w)  c = Sign(b)  d = Transpose(c)  y = MatMul(d, rows) }"""
    rows, model = integers(9, 8), local.load_model("m", parsed(text), dtype=dtype)
    make(local, rows)
    for _ in range(3):
        x, w, ids = integers(1000, 8), integers(8, 8), RANDOM.integers(9, size=1000)
        y = model.run({"x": x, "w": w, "rows": Lookup("T", ids)})["y"]
        np.testing.assert_array_equal(y, np.sign(-x @ w).T @ rows[ids])
    (compiled,) = runner_of(local)._short.programs.values()
    assert len(compiled._late) > 4 and compiled.captured == (device == "cuda")
