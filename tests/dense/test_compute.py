"""These tests check `compute` on each device and transport."""

import threading
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from dense_support import BFLOAT16, DTYPES, assert_same, some_values

import hotrows
from hotrows import InvalidRequest, Lookup, Pool
from hotrows_server import dense
from support import T, make, until

ONES = np.ones((1, 1, 4, 4), np.float32)


def test_gemm_applies_transb_alpha_and_beta(db):
    a, b = np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]])
    assert db.compute("Gemm", a, b, [10.0], transB=1, alpha=2, beta=0.5).tolist() == [[27, 39]]


def test_tf32_is_opt_in(db):
    values, eye = np.full((64, 64), 2049, np.float32), np.eye(64, dtype=np.float32)
    assert (db.compute("MatMul", values, eye) == 2049).all()
    assert (db.compute("Conv", values.reshape(1, 64, 8, 8), eye[:, :, None, None]) == 2049).all()
    assert abs(db.compute("MatMul", values, eye, tf32=True) - 2049).max() <= 1


def test_a_misaligned_bias_is_read_correctly(db):
    x, w = np.ones((3, 13), np.float16), np.ones((5, 13), np.float16)
    bias = np.arange(6, dtype=np.float16)[1:]
    assert db.compute("Gemm", x, w, bias, transB=1).tolist() == [[14, 15, 16, 17, 18]] * 3


def test_arrays_of_every_dtype_and_shape_round_trip(db):
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        for shape in [(), (0,), (1,), (3, 0, 2), (5, 7), (300, 301)]:
            values = some_values(rng, shape, dtype)
            assert_same(result := db.compute("Transpose", values.T), values)
            assert result.flags.writeable and not np.shares_memory(result, values)
    assert db.compute("Neg", torch.ones(2, dtype=torch.bfloat16)).dtype == BFLOAT16
    assert db.compute("Neg", dense.Tensor([1.0], device="cpu")).tolist() == [-1]
    assert_same(db.compute("Mul", [[1.0, 2]], 2.0), np.float32([[2, 4]]))


def test_lookups_and_pools_are_inputs(db):
    make(db)
    words = db.create_table("words", dim=2, key_type="string")
    words.put(["a", "b"], [[1, 0], [0, 2]])
    bags = Pool("T", [[0, 1], [], [3]], mode="mean")
    scores = db.compute("Gemm", bags, Lookup("words", ["b", "absent", "a"]), transB=1)
    assert scores.tolist() == [[6, 0, 2], [0, 0, 0], [16, 0, 7]]
    halves = db.compute(
        "Add", Lookup("T", [[1, 9]], missing="skip", dtype="float16"), np.float16(1)
    )
    assert_same(halves, np.float16([[[4, 5], [1, 1]]]))
    assert db.compute("Neg", Lookup("T", 2)).tolist() == [-5, -6]
    assert db.compute("Neg", Lookup("words", "b")).tolist() == [0, -2]
    assert db.compute("Relu", Lookup("T", [])).shape == (0, 2)
    with pytest.raises(InvalidRequest, match="id 4 at position 1"):
        db.compute("Relu", Lookup("T", [0, 4]))
    with pytest.raises(hotrows.KeyNotFound, match="'c'"):
        db.compute("Relu", Lookup("words", ["c"], missing="error"))
    with pytest.raises(hotrows.NotFound):
        db.compute("Relu", Lookup("gone", [0]))
    assert words.info().size == 2


def test_a_read_op_used_as_an_input_cannot_have_out(db):
    with pytest.raises(InvalidRequest, match="input 0 has out=, but its rows stay on the server"):
        db.compute("Neg", Lookup("T", [0], out=np.zeros((1, 2), np.float32)))


def test_all_reads_of_an_op_see_one_version(db):
    for name in "ab":
        make(db, np.zeros((4, 8)), name)
    stop = threading.Event()

    def write():
        for value in range(1, 100_000):
            db.write([hotrows.Put(name, [1], np.full((1, 8), value)) for name in "ab"])
            if stop.is_set():
                return

    (writer := threading.Thread(target=write)).start()
    try:
        until(lambda: db.compute("ReduceMax", Lookup("a", [1])) > 0)
        for _ in range(50):
            assert not db.compute("Sub", Lookup("a", [1]), Pool("b", [[1]])).any()
    finally:
        stop.set()
        writer.join()


def test_optional_inputs_several_outputs_and_older_axes(db):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert db.compute("Slice", x, [1], [-9], None, [-1]).tolist() == x[::-1].tolist()
    assert db.compute("ReduceSum", x, axes=[1], keepdims=False).tolist() == [3, 12]
    y, mean, variance = db.compute(
        "BatchNormalization", x, *np.ones((4, 3)), training_mode=1, momentum=0, epsilon=0
    )
    np.testing.assert_allclose(y, [[0] * 3, [2] * 3], atol=1e-6)
    np.testing.assert_allclose([mean, variance], [[1.5, 2.5, 3.5], [2.25] * 3], rtol=1e-6)
    assert db.compute("Reshape", x[:0], [0, -1]).shape == (0, 3)
    assert db.compute("Pow", np.int32([2, -1]), [2**32 + 1]).tolist() == [0, -1]
    assert db.compute("Div", [7, -7, 1, -(2**63)], [2, 2, 3, -1]).tolist() == [3, -3, 0, -(2**63)]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_mean_of_integers_is_exact_though_their_sum_does_not_fit(db, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rng = np.random.default_rng(0)
    values = rng.choice(np.array([low, low + 1, -8, -3, -1, 0, 1, 3, 8, high], dtype), (2000, 3))
    means = [int(Fraction(sum(row), 3)) for row in values.tolist()]
    assert_same(db.compute("ReduceMean", values, axes=[1], keepdims=0), np.array(means, dtype))
    assert db.compute("ReduceMean", np.full((9, 9), high, dtype)).tolist() == [[high]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_odd_power_keeps_its_sign_however_large(db, dtype):
    bases = np.float32([-np.inf, -2, -1, -0.5, -0.0, 0, 1, 2, np.nan])[:, None]
    exponents = np.array([0, 3, 2**24 + 1, 2**24 + 2, -(2**24) - 1, 2**31 - 1, -(2**31)], dtype)
    with np.errstate(all="ignore"):
        wanted = (bases.astype(np.float64) ** exponents).astype(np.float32)
    powers = db.compute("Pow", bases, exponents)
    np.testing.assert_allclose(powers, wanted, rtol=1e-6)
    assert (np.signbit(powers[:-1]) == np.signbit(wanted[:-1])).all()
    assert db.compute("Pow", np.float16(-1), [2**63 - 1, -(2**63)]).tolist() == [-1, 1]


def test_sixteen_bits_do_not_overflow_on_the_way(db):
    a = np.full((1, 1000), 16, np.float16)
    assert db.compute("Gemm", a, a, transB=1, alpha=2.0**-10).item() == 250
    assert db.compute("Softmax", np.zeros(2**17, np.float16))[0] == 2.0**-17
    assert db.compute("GlobalAveragePool", np.full((1, 1, 99, 99), 100, np.float16)).item() == 100


MISTAKES = [
    (("Convolve", ONES), {}, "there is no op 'Convolve'; the ops are Abs, Add, .*, Conv, .*Xor$"),
    (("x" * 20_000, ONES), {}, "there is no op 'xxx.*Xor$"),
    (("é\n\udc80",), {}, r"there is no op '\\xe9\\n\?'"),
    ((None,), {}, "must be an ONNX name"),
    (("Conv", ONES, ONES), {"padding": 1}, "no attribute 'padding'; it has auto_pad, dilations, "),
    (("Relu", ONES), {"alpha": 1}, "Relu has no attribute 'alpha'; it has none"),
    (("Conv", ONES), {}, "Conv takes 2 to 3 inputs, not 1"),
    (("Max", *[ONES] * 65), {}, "64"),
    (("Add", ONES, None), {}, "Add needs its input 1"),
    (("MaxPool", ONES), {}, "MaxPool needs the attribute kernel_shape"),
    (("Conv", ONES, ONES), {"pads": 1}, "pads must be a list of integers, not 1"),
    (("Conv", ONES, ONES), {"pads": [1, 1]}, "pads must be 4 integers"),
    (("Conv", ONES, ONES), {"pads": [1.5] * 4}, "'pads' must be an integer"),
    (("Conv", ONES, ONES), {"strides": [0, 1]}, "Conv: the strides must be 2 integers from 1"),
    (("Conv", ONES, ONES), {"auto_pad": "SAME"}, "auto_pad must be one of NOTSET"),
    (("Conv", ONES, ONES), {"kernel_shape": [3, 3]}, r"is not the weights', \(4, 4\)"),
    (("Gemm", [[1.0]], [[1.0]]), {"transA": 2}, "transA must be 0 or 1"),
    (("Gemm", [[1.0]], [[1.0]], [1.0, 2]), {}, r"Gemm: shape \(2,\) does not broadcast"),
    (("Add", ONES, [1]), {}, "Add: operands must share a dtype, not float32 and int64"),
    (("Add", ONES, [1.0, 2]), {}, "do not broadcast"),
    (("Add", ONES, ["a"]), {}, "the values of input 1 must be real numbers"),
    (("Neg", np.ones((1,) * 17)), {}, "17 axes are over the limit of 16"),
    (("Reshape", ONES, [4.0, 4]), {}, "input 1 must be integers, not float32"),
    (("Reshape", ONES, Lookup("T", [0])), {}, "input 1 must be integers"),
    (("Gather", T, [0, 4]), {}, "Gather: index 4 at position 1 is out of range"),
    (("Cast", ONES), {"to": 11}, r"to must be one of 1 \(float32\)"),
    (("Expand", [1.0], [10_000, 10_000]), {}, "takes 381.5 MiB, over the limit of 256 MiB"),
    (("Expand", [1.0], [2**62, 2**62]), {}, "over the limit of 2.56 values"),
    (("Add", np.ones((99_999, 1)), np.ones(99_999)), {}, "over the limit of 1,024 MiB"),
    (("ReduceSum", np.ones((0, 2**40), np.float32), [0]), {}, "over the limit of 1,024 MiB"),
    (("Conv", ONES, ONES), {"pads": [10**5] * 4, "strides": [10**5] * 2}, "limit of 1,024 MiB"),
    (("Conv", ONES, np.ones((1, 1, 300, 300))), {"pads": [2000] * 4}, "work is .* over the limit"),
    (("MaxPool", ONES), {"kernel_shape": [2000] * 2, "pads": [1999] * 4}, "work is .* over the"),
    (
        ("Conv", np.ones((1, 1, 2**20 + 4000), np.float16), np.ones((4, 1, 2**20), np.float16)),
        {},
        "reads and writes of values or more, over the limit",
    ),
    (("Identity", np.broadcast_to(np.ones(1), 2**42)), {}, "over the .*limit"),
    (("Identity", np.broadcast_to(np.uint64(1), 2**42)), {}, "over the .*limit"),
    (("MatMul", np.ones((64, 1, 1, 10**5)), np.ones((64, 10**5, 1))), {}, "over the limit"),
]


def test_bad_arguments_give_clear_errors_and_the_server_goes_on(db):
    make(db)
    for arguments, attributes, message in MISTAKES:
        with pytest.raises(InvalidRequest, match=message) as caught:
            db.compute(*arguments, **attributes)
        assert type(caught.value) is InvalidRequest
    assert db.compute("Neg", Lookup("T", [0])).tolist() == [[-1, -2]]


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.uint64])
def test_a_broadcast_input_of_another_dtype_keeps_its_values(db, dtype):
    x = np.broadcast_to(np.arange(6).astype(dtype).reshape(2, 1, 3), (4, 2, 5, 3))
    assert db.compute("Add", x, x).tolist() == (x + x).tolist()


def test_validation_takes_no_memory_for_a_huge_result(local):
    far = 56_000_000
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="over the limit of 1,024 MiB"):
            local.compute(
                "AveragePool", ONES[0, :, :1, :1], kernel_shape=[2], dilations=[far], pads=[far] * 2
            )
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_op_times_out_before_it_starts(db):
    with pytest.raises(hotrows.Timeout):
        db.compute("Neg", ONES, timeout=0)


def test_gpu_arrays_stay_there_in_process(gpu):
    cupy = pytest.importorskip("cupy")
    import hotrows_server

    with hotrows_server.open(device=gpu) as db:
        make(db)
        weights = cupy.asarray([[1.0], [10.0]], "float32")
        scores = db.compute("MatMul", Lookup("T", cupy.asarray([3, 0])), weights)
        assert isinstance(scores, cupy.ndarray) and scores.tolist() == [[87], [21]]
        same = db.compute("Reshape", weights, cupy.asarray([2]))
        same[0] = 5
        assert weights[0, 0] == 1
        for given in (
            torch.ones(2, device=gpu, dtype=torch.bfloat16),
            dense.array([1, 1], BFLOAT16),
        ):
            assert dense.from_dlpack(db.compute("Neg", given)).tolist() == [-1, -1]
    assert scores.tolist() == [[87], [21]]
