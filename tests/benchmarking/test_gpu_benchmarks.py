"""This test runs one GPU benchmark, because mypy does not check calls to CuPy and torch."""

import subprocess
import sys

import pytest

from support import ROOT, need_gpu, need_whole_gpu


@pytest.mark.slow
@pytest.mark.whole_gpu
def test_a_gpu_benchmark_writes_its_section(tmp_path):
    need_gpu()
    need_whole_gpu()
    pytest.importorskip("cupy")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("the GPU benchmarks need a CUDA build of torch")
    page = tmp_path / "RESULTS.md"
    command = [sys.executable, "-m", "benchmarks", "keyed", "--device", "cuda", "--output", page]
    # The exit status is not checked, since it also reports a missed speed target.
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert "Traceback" not in done.stderr, done.stderr
    text = page.read_text()
    assert "## keyed (cuda)" in text and "| find and gather 1M random keys" in text
