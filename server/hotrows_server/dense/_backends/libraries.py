"""This module finds cuBLASLt and cuDNN. They are not loaded until their first use."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from hotrows_server import _native

_built = re.match(r"CUDA (\d+)", _native.cuda_build())
CUDA = int(_built[1]) if _built else 12


def _known_to_loader(soname: str) -> bool:
    """Return whether a library is already loaded, or is in the system loader's cache."""
    for listing in ("/proc/self/maps", "/etc/ld.so.cache"):
        with contextlib.suppress(OSError):
            if f"/{soname}".encode() in Path(listing).read_bytes():
                return True
    return False


class Library(NamedTuple):
    """A `Library` is an optional NVIDIA library. `without` tells users what its absence costs."""

    name: str
    sonames: tuple[str, ...]  # In order of preference.
    without: str

    @property
    def env_var(self) -> str:
        return f"HOTROWS_{self.name.upper()}"

    def files(self) -> list[str]:
        """Return the files to try, in order.

        Wheels come first, because a process loads only one copy, and torch needs the one in its
        wheel.
        """
        if chosen := os.environ.get(self.env_var):
            return [] if chosen == "off" else [chosen]
        roots = [Path(root) for root in sys.path]
        folders = [
            *os.environ.get("LD_LIBRARY_PATH", "").split(":"),
            f"{sys.prefix}/lib",
            "/usr/local/cuda/lib64",
        ]
        files: list[str] = []
        for soname in self.sonames:
            files += [str(path) for root in roots for path in root.glob(f"nvidia/*/lib/{soname}")]
            files += [soname] * _known_to_loader(soname)
            files += [f"{at}/{soname}" for at in folders if at and os.path.exists(f"{at}/{soname}")]
        return list(dict.fromkeys(files))

    def why_absent(self) -> str:
        if os.environ.get(self.env_var) == "off":
            return f"{self.env_var} is off"
        return f"{self.sonames[0]} was not found; it comes with hotrows's cuda{CUDA} extra"


# cuBLASLt has the same interface in CUDA 12 and 13, and either version accepts the other's streams.
CUBLASLT = Library(
    "cuBLASLt",
    tuple(f"libcublasLt.so.{major}" for major in dict.fromkeys((CUDA, 12, 13))),
    "matmul runs on a tiled kernel, which is slower",
)
CUDNN = Library(
    "cuDNN",
    ("libcudnn.so.9",),
    "convolution, pooling and normalisation run on built-in kernels, which are slower",
)
