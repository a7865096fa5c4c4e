"""These tests check our declarations of cuBLASLt and cuDNN, and the fallbacks without them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows_server.dense._backends.libraries import CUDNN
from support import ROOT, metric, need_tool

CHECK = r"""
#include <cublasLt.h>
#include <cudnn.h>
#include <type_traits>
#include "cuda/dense/libraries/abi.h"
namespace ours = hotrows::dense::gpu::abi;
using ours::In, ours::Heuristic;

template <class A, class B>
constexpr bool kAlike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B> &&
                        std::is_floating_point_v<A> == std::is_floating_point_v<B>;
template <class... Ours, class Status, class... Theirs>
constexpr bool alike(Status (*)(Theirs...)) {
  return kAlike<int, Status> && (kAlike<Ours, Theirs> && ...);
}

#define CONSTANT(name, value) static_assert(name == value, #name);
#define FUNCTION(name, ...) static_assert(alike<__VA_ARGS__>(name), #name);
HOTROWS_LIBRARY_CONSTANTS(CONSTANT)
HOTROWS_CUBLASLT_FUNCTIONS(FUNCTION)
HOTROWS_CUDNN_FUNCTIONS(FUNCTION)
using Theirs = cublasLtMatmulHeuristicResult_t;
static_assert(sizeof(Heuristic) == sizeof(Theirs));
static_assert(offsetof(Heuristic, workspace_bytes) == offsetof(Theirs, workspaceSize));
static_assert(offsetof(Heuristic, state) == offsetof(Theirs, state));
"""


def test_our_declarations_agree_with_nvidias_headers():
    toolkit = Path(need_tool("nvcc")).resolve().parents[1]
    roots = [toolkit, toolkit / "targets/x86_64-linux", Path("/usr/local/cuda")]
    roots += [path for root in sys.path for path in Path(root).glob("nvidia/*")]
    folders = [root / "include" for root in roots]
    if not all(any((f / name).exists() for f in folders) for name in ("cudnn.h", "cublasLt.h")):
        required = os.environ.get("HOTROWS_TEST_REQUIRE_TOOLS")
        (pytest.fail if required else pytest.skip)("no cudnn.h and cublasLt.h beside nvcc")
    includes = [f"-I{folder}" for folder in (ROOT / "native", *folders)]
    command = [need_tool("g++"), "-std=c++20", "-fsyntax-only", "-w", *includes, "-xc++", "-"]
    done = subprocess.run(command, input=CHECK, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_libraries_are_found_in_wheels_first(tmp_path, monkeypatch):
    for folder in ("site/nvidia/cudnn/lib", "system"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "libcudnn.so.9").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/system")
    files = CUDNN.files()
    assert files[0] == f"{tmp_path}/site/nvidia/cudnn/lib/libcudnn.so.9"
    assert f"{tmp_path}/system/libcudnn.so.9" in files
    monkeypatch.setenv("HOTROWS_CUDNN", "/opt/libcudnn.so.9")
    assert CUDNN.files() == ["/opt/libcudnn.so.9"]
    monkeypatch.setenv("HOTROWS_CUDNN", "off")
    assert (CUDNN.files(), CUDNN.why_absent()) == ([], "HOTROWS_CUDNN is off")


def multiply_and_convolve(db):
    assert db.compute("MatMul", np.ones((3, 5)), np.ones((5, 2))).tolist() == [[5, 5]] * 3
    assert db.compute("Conv", np.ones((1, 2, 3, 3)), np.ones((1, 2, 3, 3))).item() == 18
    status = db._status()
    return status.matmul, status.convolution


def test_status_names_the_library_that_runs_the_ops(remote, device):
    expected = ("cuBLASLt", "cuDNN") if device == "cuda" else ("built-in", "built-in")
    assert multiply_and_convolve(remote) == expected


def test_a_server_without_them_says_so_and_computes(gpu, tmp_path):
    (broken := tmp_path / "libcudnn.so.9").write_text("not a library")
    with (
        LocalServer("--device", gpu, HOTROWS_CUBLASLT="off", HOTROWS_CUDNN=str(broken)) as server,
        hotrows.connect(server.address, timeout=60) as db,
    ):
        assert (
            "cuBLASLt is not in use (HOTROWS_CUBLASLT is off), so matmul runs on a tiled"
            in server.log()
        )
        assert multiply_and_convolve(db) == ("built-in", "built-in")
        server.wait_for("cuDNN is not in use")
        assert server.log().count("cuDNN is not in use") == 1 and "does not load" in server.log()
        assert metric(server, "hotrows_gpu_dense_calls_total", kernel="tiled") == 2
        assert metric(server, "hotrows_gpu_dense_calls_total", kernel="cuBLASLt") == 0


def test_ops_keep_within_the_memory_cap(gpu):
    with (
        LocalServer("--device", gpu, "--memory", "2GiB") as server,
        hotrows.connect(server.address, timeout=60) as db,
    ):
        rows = (db._status().memory_free_bytes - (140 << 20)) // 1024
        table = db.create_table("t", dim=256, num_rows=rows)
        with pytest.raises(hotrows.OutOfMemory, match="no room for an array"):
            db.compute("ReduceSum", hotrows.Lookup("t", np.zeros(120_000, np.int64)))
        assert multiply_and_convolve(db)[1] == "built-in"
        assert "which --memory does not leave" in server.log()
        table.update([1], np.ones((1, 256)))
        db.drop_table("t")
        assert multiply_and_convolve(db) == ("cuBLASLt", "cuDNN")
