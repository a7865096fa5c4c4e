"""This package provides the backends, which hold the memory of arrays and run their kernels."""

import logging
import os
import re
import threading
from typing import Any

from hotrows import InvalidRequest, Unavailable
from hotrows._common.formatting import brief
from hotrows_server._native import DenseDevice, Engine
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDNN, Library
from hotrows_server.dense._backends.reference import NumpyDevice

_log = logging.getLogger("hotrows")


class Backend:
    """A `Backend` is a device on which arrays live: NumPy, the CPU, one GPU, or a dry run.

    `kernels` has the methods of a DenseDevice, which take each array as its `_view`. Every backend
    has four kernels: `map` (elementwise), `reduce`, `matmul` and `rows` (gather, or scatter-add).
    `convolve`, `pool`, `normalise` and `activate` are optional, and return False if they decline.
    """

    def __init__(
        self, name: str, kernels: Any, gpu: int | None = None, absent: dict[str, str] | None = None
    ) -> None:
        self.name = name
        self.kernels: DenseDevice = kernels
        self.gpu = gpu
        self._absent = absent or {}
        self._reported: set[str] = set()

    @property
    def is_dry_run(self) -> bool:
        """Whether the backend's arrays have shapes but no values."""
        return self.name == "dry"

    def why_unused(self, library: Library) -> str | None:
        """Return why a GPU cannot use a library, or None. Some reasons appear only on first use."""
        if self.gpu is None:
            return None
        return self._absent.get(library.name) or self.kernels.missing().get(library.name)

    def warn_if_unused(self, library: Library) -> None:
        """Log a warning, once, if slower kernels are used in place of a library."""
        if library.name not in self._reported and (why := self.why_unused(library)):
            self._reported.add(library.name)
            _log.warning("%s is not in use (%s), so %s", library.name, why, library.without)


def open_backend(
    gpu: int | None,
    engine: Engine | None = None,
    libraries: tuple[Library, ...] = (CUBLASLT, CUDNN),
) -> Backend:
    """Return a backend with its own stream and memory pool.

    If `engine` is given, the backend's memory counts towards that engine's memory budget.
    """
    if gpu is None:
        return Backend("cpu", DenseDevice(None, [], [], False, None))
    files = {each: each.files() if each in libraries else [] for each in (CUBLASLT, CUDNN)}
    kernels = DenseDevice(gpu, files[CUBLASLT], files[CUDNN], True, engine)
    absent = {
        each.name: each.why_absent() if each in libraries else "as asked"
        for each, found in files.items()
        if not found
    }
    return Backend(f"cuda:{gpu}", kernels, gpu, absent)


_shared: dict[str, Backend] = {}
_open_lock = threading.RLock()


def _open(device: str) -> Backend:
    if device == "numpy":
        return Backend(device, NumpyDevice())
    if device == "cpu":
        return open_backend(None)
    if device == "auto":
        try:
            return backend_of("cuda")
        except Unavailable as error:
            _log.info("dense arrays are on the CPU, because %s", error)
            return backend_of("cpu")
    gpu = int(device.partition(":")[2] or 0)
    if device != f"cuda:{gpu}":
        return backend_of(f"cuda:{gpu}")
    try:
        return open_backend(gpu)
    except Unavailable as error:
        raise Unavailable(f"cannot use {device}: {error}") from None


def backend_of(device: str) -> Backend:
    """Return the backend that all of this process's arrays on a device share."""
    if isinstance(device, str) and (known := _shared.get(device)):
        return known
    if not isinstance(device, str) or not re.fullmatch(r"auto|numpy|cpu|cuda(:\d{1,4})?", device):
        raise InvalidRequest(
            f"device must be auto, numpy, cpu, cuda or cuda:N, not {brief(device)}"
        )
    with _open_lock:
        if device not in _shared:
            _shared[device] = _open(device)
        return _shared[device]


def open_gpus() -> set[Backend]:
    return {backend for backend in list(_shared.values()) if backend.gpu is not None}


class _ForkedDevice:
    """A `_ForkedDevice` replaces a GPU in a forked child, where CUDA would crash or hang."""

    def __init__(self, kernels: DenseDevice) -> None:
        self._kernels = kernels

    def __getattr__(self, _: str) -> Any:
        raise Unavailable(
            "dense arrays on a GPU do not survive a fork; start workers with 'spawn', or use "
            "device='cpu' in them"
        )


def _after_fork() -> None:
    for backend in open_gpus():
        backend.kernels = _ForkedDevice(backend.kernels)  # type: ignore[assignment]


os.register_at_fork(after_in_child=_after_fork)
