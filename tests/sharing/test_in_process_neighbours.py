"""These tests check that an engine disturbs neither a fork nor a CUDA graph of its process."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import hotrows_server
from hotrows import Lookup, Normal
from support import T, make, need_gpu


def anonymous_mib():
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"^Anonymous: +(\d+) kB", mappings, re.MULTILINE))) >> 10


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_host_table(local):
    before = anonymous_mib()
    table = local.create_table("T", dim=256, num_rows=200_000, placement="host")
    table.put([7], np.ones((1, 256)))
    assert anonymous_mib() > before + 150
    if (child := os.fork()) == 0:
        os._exit(anonymous_mib() > before + 50)
    assert os.waitpid(child, 0)[1] == 0
    assert table[7].all()


@pytest.mark.parametrize("arrays", ["numpy", "cupy"])
def test_calls_succeed_while_another_thread_captures_a_cuda_graph(threads, arrays):
    need_gpu()
    cupy = pytest.importorskip("cupy")
    xp = cupy if arrays == "cupy" else np
    counter, stream = cupy.zeros(1), cupy.cuda.Stream(non_blocking=True)
    counter += 0  # This compiles the kernel, which a capture may not do.
    ids, many = xp.asarray([2, 0]), xp.zeros(3_000_000, np.int64)
    rows = xp.ones((2, 2), np.float32)
    cupy.cuda.Device().synchronize()

    def call_everything():
        found = table[ids].tolist()
        large = table[many]  # This allocates memory on the GPU and the host.
        keyed = db.create_table("keyed", dim=2, init=Normal(1))
        keyed.put(np.arange(5000), np.ones((5000, 2)))
        db.drop_table("keyed")
        table.put(ids, rows)
        hits = table.search([1, 1], k=1).keys.tolist()
        return found, large[-1].tolist(), hits, db.compute("Neg", Lookup("T", [0])).tolist()

    with hotrows_server.open(device="cuda") as db:
        table = make(db)
        with stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                counter += 1
                results = threads.submit(call_everything).result()
                counter += 1
            finally:
                graph = stream.end_capture()
            graph.launch()
            stream.synchronize()
        assert results == ([T[2], T[0]], T[0], [[3]], [[-1, -1]])
        assert counter.item() == 2 and table[0].tolist() == [1, 1]
