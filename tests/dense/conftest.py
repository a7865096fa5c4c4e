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
    """Copies values to each backend."""
    return lambda values, dtype=None: dense.array(values, dtype, device=backend)


@pytest.fixture(params=["numpy", "cpu", "cuda", "cuda-bare"])
def place(request):
    """As `put`, and also to a GPU that has neither cuBLASLt nor cuDNN."""
    if "cuda" in request.param:
        need_gpu()
    if request.param == "cuda-bare":
        return lambda values: upload(bare_gpu(), np.asarray(values))
    return lambda values: dense.array(values, device=request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    need_gpu()
    return request.param
