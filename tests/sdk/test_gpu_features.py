"""These tests give `Features`, padding and lengths to an engine as CuPy and torch GPU arrays."""

import numpy as np
import pytest
import torch

import hotrows_server
from hotrows import Adagrad, Error, Features, Lookup, Normal, Pool
from hotrows._common.arrays import to_host
from support import make, need_gpu, rows_of, same_bits

KINDS = {
    "dense": {"num_rows": 100},
    "half": {"num_rows": 100, "dtype": "float16"},
    "keyed": {},
    "host": {"num_rows": 100, "placement": "host", "cache_bytes": 4096},
}
NAMES = [*KINDS, "dense"]


@pytest.fixture(params=["cupy", "torch"])
def there(request):
    """Return a function that copies a NumPy array to the GPU."""
    need_gpu()
    cupy = pytest.importorskip("cupy")
    if request.param == "torch" and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return cupy.asarray if request.param == "cupy" else lambda a: torch.tensor(a, device="cuda")


@pytest.fixture
def gpu(there):
    with hotrows_server.open(device="cuda") as db:
        yield db


# The kernel that sums lengths takes 4,096 of them at a time.
@pytest.mark.parametrize(("dim", "batch"), [(1, 0), (6, 1), (32, 4096), (8, 9001)])
def test_gpu_arrays_give_the_same_bits_as_host_arrays(there, gpu, dim, batch):
    rng = np.random.default_rng(batch)
    lengths = rng.integers(0, 4, (len(NAMES), batch), np.int32)
    ids, single = (rng.integers(-1, 100, shape) for shape in (lengths.sum(), lengths.shape))
    weights, grads = rng.random(ids.shape), rng.normal(size=(batch, len(NAMES), dim))

    def run(move_ids, move):
        for name, kind in KINDS.items():
            gpu.create_table(name, dim=dim, init=Normal(1, 0), optimizer=Adagrad(), **kind)
        first = ids[: lengths[0].sum()]
        ops = [
            Features(NAMES, move_ids(ids), move(lengths), weights=move(weights), padding_id=-1),
            Features(NAMES, move_ids(ids), move(lengths), mode="mean", missing="skip"),
            Features(NAMES, move_ids(abs(ids)), move(lengths), dtype="float16"),
            Features(NAMES, move_ids(single), padding_id=-1, dtype="float16"),
            Features(NAMES, move_ids(abs(single))),
            Pool("dense", move_ids(first), lengths=move(lengths[0]), padding_id=-1),
            Lookup("dense", move_ids(single[0]), padding_id=-1),
        ]
        gradients = [grads] * 5 + [grads[:, 0]] * 2
        gpu.write([op.backward(move(each)) for op, each in zip(ops, gradients, strict=True)])
        arrays = [array for result in gpu.read(ops) for array in (result.rows, result.found)]
        assert {type(array) is np.ndarray for array in arrays} == {move_ids is np.asarray}
        if batch:
            arrays.append(gpu.compute("Identity", ops[0]))
        for name in KINDS:
            gpu.drop_table(name)
        return [to_host(array) for array in arrays]

    expected = run(np.asarray, np.asarray)
    for move_ids in (there, np.asarray):
        assert all(map(same_bits, run(move_ids, there), expected))


def test_errors_are_the_same_as_for_host_arrays(there, gpu):
    tables = make(gpu), make(gpu, [[1, 40_000], [1, 70_000]], "U")
    before = [rows_of(table) for table in tables]
    ones, nan = np.ones((2, 2, 2)), np.ones((2, 2, 2))
    nan[1, 1, 1] = np.nan

    def errors(move):
        def features(ids, lengths=None, **options):
            bounds = None if lengths is None else move(np.array(lengths))
            return Features(["T", "U"], move(np.array(ids)), bounds, **options)

        bad_reads = [
            features([0, 1], [[1, 0], [0, 2]]),
            features([0, 1], [[3, 0], [0, -1]]),
            features([0, 1], [[2**32 + 1, 0], [0, 1]]),
            features([0, 1], [[2**63 - 1, 2**63 - 1], [2, 2]]),
            features([0, 1, 2], [[1, 0], [1, 1]]),
            features([[0, 3], [1, 2]]),
            features([[0, -1], [1, 2]], padding_id=-1),
        ]
        calls = [(gpu.read, op) for op in bad_reads]
        calls += [(gpu.write, op.backward(move(ones))) for op in bad_reads]
        calls += [
            (gpu.write, features([[0, 1], [0, 1]]).backward(move(nan))),
            (gpu.read, features([0, 0], [[0, 0], [0, 2]], dtype="float16")),
            (gpu.read, features([[0, 0], [1, 0]], dtype="float16")),
            (gpu.read, Pool("T", move(np.arange(3)), lengths=move(np.array([4, -1])))),
            (gpu.read, Pool("T", move(np.arange(3)), lengths=move(np.array([1, 1])))),
        ]
        for call, op in calls:
            with pytest.raises(Error) as caught:
                call([op])
            yield type(caught.value), str(caught.value), caught.value._fields()

    assert list(errors(there)) == list(errors(np.asarray))
    assert [rows_of(table) for table in tables] == before


def test_gpu_arrays_reach_a_server_through_pinned_memory(there, remote):
    table = remote.create_table("T", dim=3, num_rows=4)
    rows = np.arange(12, dtype=np.float32).reshape(3, 4)
    table.put(there(np.arange(4)), there(rows).T)
    op = Features(["T"], there(np.int32([0, 1, 3])), there(np.int32([[2, 1]])))
    assert remote.read([op])[0].rows.tolist() == [[[1, 9, 17]], [[3, 7, 11]]]
    assert table.lookup(there(np.int64([]))).rows.shape == (0, 3)
    assert table.lookup(there(np.array(2))).rows.tolist() == [2, 6, 10]
    runtime, copy = pytest.importorskip("cupy").cuda.runtime, to_host(there(rows))
    assert runtime.pointerGetAttributes(copy.ctypes.data).type == runtime.memoryTypeHost
