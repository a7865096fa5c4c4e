"""These tests check DLPack import and export, and users' own kernels."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from dense_support import DTYPES, FLOATS, assert_near, assert_same, pair, wide

from hotrows import InvalidRequest
from hotrows_server import dense

BUSY_CYCLES = 200_000_000  # This is about 0.1 s, long enough to expose a stream that does not wait.


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_torch_shares_both_ways(put, dtype):
    x = put(np.zeros((4, 6)), dtype)
    theirs = torch.from_dlpack(x[1:, ::2].T)
    assert (theirs.shape, str(theirs.dtype)) == ((3, 3), f"torch.{dtype}")
    theirs[1, 0] = 1
    assert np.argwhere(x.numpy()).tolist() == [[1, 2]]
    back = dense.from_dlpack(theirs[1:])
    back[1, 2] = 1
    assert theirs.nonzero().tolist() == [[1, 0], [2, 2]] and x[3, 4].item() == 1


def test_numpy_shares_both_ways():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = dense.from_dlpack(values[::-1, 1:])
    x[0] = -1
    assert values[2].tolist() == [8, -1, -1, -1]
    assert np.shares_memory(np.from_dlpack(x[::-1]), values)
    assert np.from_dlpack(x).tolist() == values[::-1, 1:].tolist()
    assert not np.shares_memory(np.from_dlpack(x[::-1], copy=True), values)
    with pytest.raises(BufferError, match="needs a copy"):
        np.from_dlpack(x, copy=False)
    dense.from_dlpack(values[1:])[...] = dense.from_dlpack(values[:-1])
    assert values[:, 0].tolist() == [0, 0, 4]


def test_empty_and_scalar_arrays_are_shared(put):
    for shape in [(), (0,), (3, 0)]:
        assert (dense.from_dlpack(torch.from_dlpack(put(np.ones(shape)))) + 1).shape == shape
    assert dense.from_dlpack(torch.ones(0, 2)).sum(0).tolist() == [0, 0]


def test_memory_lives_as_long_as_either_side_needs_it(put):
    theirs = torch.from_dlpack(put(np.ones(1000)))
    others = [put(np.zeros(1000)) for _ in range(8)]
    assert theirs.sum() == 1000 and len(others) == 8

    values = np.ones(4, np.float32)
    alive, x = weakref.ref(values), dense.from_dlpack(values)
    capsule = x.__dlpack__()
    del values, x
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


def test_what_cannot_be_shared_or_written():
    frozen = np.ones(3, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(InvalidRequest, match="read-only memory"):
        dense.from_dlpack(frozen).fill(0)
    assert not np.from_dlpack(dense.from_dlpack(frozen)).flags.writeable
    for data, message in [
        (np.ones(3), "only float32, float16"),
        ([1.0], "a list cannot be shared"),
        (torch.tensor([1 + 2j]).conj().imag, "cannot be shared"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "not aligned"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            dense.from_dlpack(data)


def test_cupy_shares_both_ways_and_array_copies(cupy):
    theirs = cupy.arange(6, dtype="float32")
    shared, copy = dense.from_dlpack(theirs[::-1]), dense.array(theirs)
    shared[0] = 50
    assert (theirs[5], copy[5].item(), copy.device) == (50, 5, "cuda:0")
    cupy.from_dlpack(copy)[0] = 7
    assert copy[0].item() == 7
    assert dense.array(cupy.ones(2, "float64")).dtype == "float32"
    assert np.from_dlpack(copy, device="cpu").tolist() == copy.tolist()


@pytest.mark.parametrize("side", [False, True], ids=["default", "side"])
def test_our_ops_wait_for_the_producers_stream(gpu, side):
    dense.zeros(1, device=gpu)
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        theirs = torch.zeros(1000, device=gpu).add_(1)
        torch.cuda._sleep(BUSY_CYCLES)
        theirs.add_(1)
        assert dense.from_dlpack(theirs).sum().item() == 2000


def keep_busy(gpu):
    big = dense.zeros((4096, 4096), device=gpu)
    for _ in range(20):
        big @ big


@pytest.mark.parametrize("side", [False, True], ids=["default", "side"])
def test_the_consumers_stream_waits_for_our_ops(gpu, side):
    x = dense.zeros(1000, device=gpu)
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        # Load torch's kernels first, since loading waits for ours.
        torch.ones(1000, device=gpu).sum().item()
        keep_busy(gpu)
        x += 1
        assert torch.from_dlpack(x).sum().item() == 1000


def test_shared_memory_stays_in_order_with_the_default_stream(gpu):
    theirs = torch.zeros(1000, device=gpu).mul_(2).add_(0)
    x = dense.from_dlpack(theirs)
    for _ in range(2):
        keep_busy(gpu)
        x += 1
        theirs.mul_(2)
        torch.cuda._sleep(BUSY_CYCLES)
        theirs.add_(1)
    assert set(x.tolist()) == {9}


def test_freed_memory_is_not_reused_while_a_kernel_runs(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(1000, device=gpu).fill_(1).sum().item()
        theirs = torch.from_dlpack(dense.array(np.ones(1000), device=gpu))
        torch.cuda._sleep(BUSY_CYCLES)
        total = theirs.sum()
        del theirs
        others = [dense.zeros(1000, device=gpu) for _ in range(8)]
        assert total.item() == 1000 and len(others) == 8

        borrowed = dense.from_dlpack(torch.ones(1000, device=gpu))
        keep_busy(gpu)
        ours = borrowed.sum()
        del borrowed
        others = [torch.zeros(1000, device=gpu) for _ in range(8)]
        assert ours.item() == 1000


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_users_kernel(cupy, dtype):
    rng = np.random.default_rng(0)
    fused = dense.kernel("i > 0 ? a * i + out : tanhf(n)")
    for shape in [(33, 7), (0, 7), (7,)]:
        (x, left), (y, right) = (pair(rng, dense.array, s, dtype) for s in (shape, (7,)))
        expected = np.where(left > 0, 2.5 * wide(left) + wide(right), np.tanh(1))
        assert_near(fused(a=2.5, i=x, out=y.to("cpu"), n=1), expected, dtype, 2, 1e-6)


def test_a_users_kernel_on_integers_and_in_order(cupy):
    x = dense.array([2**40 + 5, 7])
    assert_same(dense.kernel("x % m + (x >> 40)")(x=x, m=4), np.int64([2, 3]))
    double, y = dense.kernel("2 * y"), dense.zeros(4)
    double(y=y)
    keep_busy("cuda")
    assert (double(y=y + 1) + 1).tolist() == [3] * 4


def test_a_kernel_that_does_not_compile(cupy):
    with pytest.raises(InvalidRequest, match=r'(?s)does not compile with x: .*"y" is undefined'):
        dense.kernel("x + y")(x=dense.zeros(2))


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(gpu):
    code = """
import os, hotrows
from hotrows_server import dense
x = dense.zeros(2**24, device="cuda")
if os.fork() == 0:
    try:
        x + 1
    except hotrows.Unavailable as error:
        del x
        print(error, flush=True)
    os._exit(0)
print(os.wait()[1], (x + 1).max().item())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "do not survive a fork" in done.stdout and done.stdout.endswith("0 1.0\n"), done.stderr


def test_kernels_are_for_the_gpu():
    with pytest.raises(InvalidRequest, match="must be on a GPU"):
        dense.kernel("x")(x=dense.zeros(2, device="cpu"))
    with pytest.raises(InvalidRequest, match="must be CUDA text"):
        dense.kernel(None)
