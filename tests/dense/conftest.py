"""These fixtures run each dense test on every backend."""

import numpy as np
import pytest
from dense_support import bare_gpu

from hotrows_server import dense
from hotrows_server.dense._array import upload
from support import need_gpu


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        need_gpu()
    return request.param


@pytest.fixture
def put(backend):
    """Return a function that copies values to the backend under test."""
    return lambda values, dtype=None: dense.array(values, dtype, device=backend)


@pytest.fixture(params=["numpy", "cpu", "cuda", "cuda-bare"])
def put_any(request):
    """Work as `put` does, but also cover a GPU that has neither cuBLASLt nor cuDNN."""
    if "cuda" in request.param:
        need_gpu()
    if request.param == "cuda-bare":
        return lambda values: upload(bare_gpu(), np.asarray(values))
    return lambda values: dense.array(values, device=request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    need_gpu()
    return request.param
