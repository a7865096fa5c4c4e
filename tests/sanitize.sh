#!/usr/bin/env bash
# Runs the tests that use the CUDA backend in their own process under compute-sanitizer's tools.
set -euo pipefail
cd "$(dirname "$0")/.."
export HOTROWS_TEST_REQUIRE_GPU=1

# Left out: a test that uses CUDA's profiler, which cannot attach beside the sanitizer, and two
# whose long-running kernels would take it many minutes.
tests='(cuda-local or test_gpu_arrays or test_batching) and not cpu and not share'
tests+=' and not callers_stream and not long_read'
for tool in ${*:-memcheck initcheck racecheck synccheck}; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 \
    "${PYTHON:-python3}" -m pytest -q -p no:cacheprovider -m 'not slow' -k "$tests"
done
