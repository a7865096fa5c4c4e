"""This module builds the Valkey client in mget.cpp, and calls it."""

import contextlib
import ctypes
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from benchmarks.peers.rows import DIM, ROW_BYTES, Ids, Rows
from benchmarks.peers.servers import PREFETCHED_KEYS


@contextlib.contextmanager
def built_library() -> Iterator[str]:
    """Compile the client, and yield the path of its shared library."""
    with tempfile.TemporaryDirectory() as folder:
        compiler, library = shlex.split(os.environ.get("CXX", "c++")), f"{folder}/mget.so"
        options = "-std=c++20", "-O3", "-shared", "-fPIC", "-o", library
        subprocess.run([*compiler, *options, Path(__file__).with_name("mget.cpp")], check=True)
        yield library


@contextlib.contextmanager
def compiled_client(library: str, address: str) -> Iterator[Callable[[Ids], Rows]]:
    mget = ctypes.CDLL(library).mget
    mget.argtypes, mget.restype = [c_int, c_void_p, c_size_t, c_size_t, c_void_p, c_size_t], c_bool
    host, port = address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptor = connection.fileno()

        def fetch(ids: Ids) -> Rows:
            rows = np.empty((count := len(ids), DIM), np.float32)
            if not mget(descriptor, ids.tobytes(), count, PREFETCHED_KEYS, rows.ctypes, ROW_BYTES):
                raise ConnectionError("Valkey did not return a row for every key")
            return rows

        yield fetch
