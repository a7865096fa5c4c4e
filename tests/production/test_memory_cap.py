"""These tests check the --memory option."""

import numpy as np
import pynvml
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows_server._engine.memory_cap import MemoryCap
from hotrows_server._engine.opening import open_engine
from support import metric

MIB = 1 << 20


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GiB", 2**30),
        ("1g", 2**30),
        ("1Gi", 2**30),
        (" 1.5 GB", 15 * 10**8),
        ("500MB", 5 * 10**8),
        ("200000000B", 2 * 10**8),
    ],
)
def test_the_cap_accepts_sizes_with_units(text, size):
    engine = open_engine("cpu")
    MemoryCap(text).apply(engine)
    assert engine.memory()[1] == size


def test_a_share_and_a_cap_past_the_device():
    for text, share in (("50%", 0.5), ("999999TiB", 1)):
        engine = open_engine("cpu")
        total = engine.memory()[1]
        MemoryCap(text).apply(engine)
        assert engine.memory()[1] == int(total * share)


@pytest.mark.parametrize(
    "text", ["8", "0.75", "-1G", "101%", "1,5G", "nanG", "8 gigs", "0G", "128MiB"]
)
def test_an_invalid_size_is_rejected(text):
    with pytest.raises(hotrows.InvalidRequest, match="must be a size with its unit|leaves no room"):
        MemoryCap(text).apply(open_engine("cpu"))


def gpu_processes():
    pynvml.nvmlInit()
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    running = (each for gpu in gpus for each in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return {each.pid: each.usedGpuMemory for each in running}


def test_the_cap_holds_and_memory_comes_back(device):
    cap = (2048 if device == "cuda" else 256) * MIB
    with LocalServer("--device", device, "--memory", f"{cap}B") as server:
        db = hotrows.connect(server.address, timeout=120)

        def free():
            if device == "cuda" and (taken := gpu_processes().get(server.process.pid)):
                assert taken <= cap  # This is the use that nvidia-smi shows.
            return metric(server, "hotrows_device_memory_free_bytes")

        assert metric(server, "hotrows_device_memory_total_bytes") == cap
        at_first = free()
        room = int(at_first) - 128 * MIB
        with pytest.raises(hotrows.OutOfMemory, match="--memory"):
            db.create_table("t", dim=256, num_rows=(room + 4 * MIB) // 1024)

        # Rows, optimizer state and growth each reach the cap in turn.
        dense = db.create_table(
            "t", dim=256, num_rows=(room - 40 * MIB) // 1024, optimizer=hotrows.Adagrad()
        )
        with pytest.raises(hotrows.OutOfMemory, match="optimizer state"):
            dense.update([0], np.ones((1, 256)))
        keyed, size = db.create_table("k", dim=256), 0
        with pytest.raises(hotrows.OutOfMemory, match="--memory"):
            for size in range(0, 100_000, 2000):
                keyed.put(np.arange(size, size + 2000), np.ones((2000, 256), np.float32))
        assert len(keyed) == size > 16_000 and keyed[size - 1].all() and free() < 140 * MIB

        # Requests still run, unless their scratch memory would exceed the cap.
        dense.put(np.arange(30_000), np.ones((30_000, 256), np.float32))
        if device == "cuda":
            with pytest.raises(hotrows.OutOfMemory, match="needs while it runs"):
                dense.put(np.arange(250_000), np.zeros((250_000, 256), np.float32))
            # Cached scratch memory does not stop a later request from running.
            for count in (80_000, 10, 80_000, 10):
                dense.put(np.arange(count), np.ones((count, 256), np.float32))
        free()
        assert dense[0].all()
        db.drop_table("k")
        on_host = db.create_table("h", dim=256, num_rows=200_000, placement="host")
        assert on_host.info().host_bytes > free()

        for name in db.tables():
            db.drop_table(name)
        db.create_table("t", dim=256, num_rows=(room - 4 * MIB) // 1024)
        assert free() < 140 * MIB
