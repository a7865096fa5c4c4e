"""These tests pass CuPy and DLPack arrays to an in-process engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hotrows
import hotrows_server
from hotrows import SGD, Adagrad, InvalidRequest, Normal, Pool, Update
from support import T, engine_of, make, need_gpu, need_whole_gpu, rows_of, same_bits, until


@pytest.fixture
def cp():
    need_gpu()
    return pytest.importorskip("cupy")


@pytest.fixture
def gpu(cp):
    with hotrows_server.open(device="cuda") as db:
        yield db


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("dim", [1, 6, 32])
def test_gpu_arrays_give_the_same_bits_as_host_arrays(cp, gpu, dtype, dim):
    rng = np.random.default_rng(0)
    ids, lengths = rng.zipf(1.2, 3000) % 101 - 1, rng.multinomial(3000, [1 / 50] * 50)
    weights, grads = rng.normal(size=3000), rng.normal(size=(3000, dim)).astype("f4")

    def unaligned(array):
        return cp.asarray(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(
            array.shape
        )

    def run(name, there):
        table = gpu.create_table(
            name, dim=dim, num_rows=100, dtype=dtype, init=Normal(1, 0), optimizer=Adagrad()
        )
        pools = [
            Pool(name, there(ids), lengths=there(lengths), weights=there(weights), padding_id=-1),
            Pool(name, there(ids.reshape(50, 60)), mode="mean", missing="skip"),
        ]
        table.put(there(np.int32([3, 4, 3])), there(grads[:3].astype("f2")))
        gpu.write(
            [
                *(p.backward(there(grads[:50])) for p in pools),
                Update(name, there(abs(ids)), there(grads)),
            ]
        )
        results = [
            *gpu.read(pools),
            table.lookup(there(ids), missing="skip"),
            table.lookup(there(np.arange(100).reshape(4, 25)), dtype=dtype),
        ]
        return [array for result in results for array in (result.rows, result.found)]

    expected = run("host", np.asarray)
    for name, there in (("aligned", cp.asarray), ("unaligned", unaligned)):
        for ours, theirs in zip(run(name, there), expected, strict=True):
            assert isinstance(ours, cp.ndarray)
            assert same_bits(ours.get(), theirs)


def test_torch_tensors_and_mixed_placement_are_accepted(cp, gpu):
    table = make(gpu, optimizer=SGD(lr=1))
    table.update([0], torch.ones(1, 2, device="cuda", requires_grad=True))
    table.update(torch.tensor([1], device="cuda"), [[1, 1]])
    rows = table[torch.tensor([[0, 1]], device="cuda", dtype=torch.int32)]
    assert torch.from_dlpack(rows).tolist() == [[[0, 1], [2, 3]]]
    assert table[cp.asarray(2)].tolist() == [5, 6]
    assert table[cp.zeros(0, int)].shape == (0, 2)
    assert table[cp.arange(4)[::-2]].tolist() == [[7, 8], [2, 3]]


def test_bad_gpu_arrays_get_the_same_errors(cp, gpu):
    table = make(gpu, dtype="float16")
    ids, ones = cp.asarray([0, 1]), cp.ones((2, 2))
    for call, message in (
        (lambda: table[cp.asarray([1, 4])], "id 4 at position 1"),
        (lambda: table.pool(cp.asarray([[2, 0, -1]])), "id -1 at position 2"),
        (lambda: table.update(cp.asarray([1, 4]), ones), "id 4 at position 1"),
        (
            lambda: table.update(ids, cp.asarray([[1, 1], [np.nan, 0]])),
            "non-finite gradient at position 1",
        ),
        (lambda: table.put(ids, ones * 1e5), "out of range for float16"),
        (
            lambda: gpu.write([Pool("T", ids[None], weights=ones[0] * np.inf).backward(ones[:1])]),
            "non-finite weight",
        ),
        (lambda: table[cp.asarray([1.0])], "ids must be integers"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            call()
    assert (rows_of(table), table.lookup([]).version, table.info().steps) == (T, 1, 0)


def test_a_bad_write_hurts_no_other_in_its_batch(cp, gpu):
    table, engine = make(gpu, optimizer=SGD(lr=1)), engine_of(gpu)
    good, bad = cp.ones((2, 2), "f4"), cp.full((2, 2), np.nan, "f4")
    writes = [([0, 1], good), ([0, 2**40], good), ([0, 1], bad)] * 3
    engine.begin_write_barrier(60)
    with ThreadPoolExecutor(len(writes)) as threads:
        futures = [threads.submit(table.update, cp.asarray(ids), grads) for ids, grads in writes]
        until(lambda: engine.queued == len(writes))
        engine.end_write_barrier()
    assert [type(f.exception()) for f in futures] == [
        type(None),
        InvalidRequest,
        InvalidRequest,
    ] * 3
    assert rows_of(table) == [[-2, -1], [0, 1], [5, 6], [7, 8]]


def test_work_on_the_callers_stream_is_waited_for(cp, gpu):
    table = make(gpu)
    slow = cp.ones((4096, 4096), "f4")
    with cp.cuda.Stream(non_blocking=True):
        ids = cp.zeros(1, int)
        for _ in range(10):
            slow @ slow
        ids += 3
        assert table[ids].tolist() == [[7, 8]]


def test_a_cpu_engine_takes_gpu_arrays(cp):
    with hotrows_server.open(device="cpu") as db:
        assert make(db)[cp.asarray([1])].tolist() == [[3, 4]]


@pytest.mark.slow
@pytest.mark.whole_gpu
def test_optimizer_state_that_does_not_fit_is_rejected(gpu):
    need_whole_gpu()
    rows = int(gpu._status().memory_free_bytes * 0.4) // 2048
    table = gpu.create_table("t", dim=1024, num_rows=rows, dtype="float16", optimizer=Adagrad())
    small = make(gpu, optimizer=Adagrad())
    with pytest.raises(hotrows.OutOfMemory, match="optimizer state"):
        gpu.write([Update("T", [0], [[1, 1]]), Update("t", [0], np.ones((1, 1024)))])
    assert (rows_of(small), small.info().state_bytes) == (T, 0)
    assert not table[0].any()
    assert table.put([rows - 1], np.ones((1, 1024))) == 2


@pytest.mark.parametrize("placement", ["device", "host"])
def test_keys_stay_on_the_gpu(cp, gpu, placement):
    table = gpu.create_table("t", dim=2, optimizer=SGD(lr=1), placement=placement)
    keys = cp.asarray([2**63 + 1, 7, 2**63 + 1], "uint64")
    table.update(keys, cp.ones((3, 2), "f4"))
    table.delete(keys[1:2])
    result = table.lookup(keys)
    assert type(result.found) is cp.ndarray
    assert result.found.tolist() == [True, False, True]
    assert result.rows.tolist() == [[-2, -2], [0, 0], [-2, -2]]
    with pytest.raises(hotrows.KeyNotFound, match="key 7 at position 1 is absent"):
        table[keys]
    with pytest.raises(InvalidRequest, match="non-finite gradient"):
        table.update(cp.arange(1000), cp.full((1000, 2), cp.nan, "f4"))
    assert len(table) == 1


def test_out_is_where_the_ids_are(cp, gpu):
    table, out = make(gpu), cp.zeros((3, 2), "float32")
    assert table.lookup(cp.array([3, 0]), out=out[1:]).rows.data.ptr == out[1:].data.ptr
    assert out.tolist() == [[0, 0], T[3], T[0]]
    with pytest.raises(InvalidRequest, match="out must be a CuPy array, since the ids are on"):
        table.lookup(cp.array([3]), out=np.zeros((1, 2), "float32"))
    with pytest.raises(InvalidRequest, match="out must be a NumPy array, not cupy.ndarray"):
        table.lookup([3], out=out[:1])
