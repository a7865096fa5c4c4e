#!/usr/bin/env bash
# Runs the tests that use the CUDA backend in their own process under compute-sanitizer's tools.
set -euo pipefail
cd "$(dirname "$0")/.."
export HOTROWS_TEST_REQUIRE_GPU=1

# Left out: tests that use CUDA's profiler, which cannot attach beside the sanitizer, and those
# with so many or such long kernels that it would take many minutes.
tests='((cuda and local) or test_gpu_arrays or (test_batching and cuda)) and not share'
tests+=' and not (test_concurrency or r10 or callers_stream or long_read or past_the_message'
tests+=' or many_ids or stateful or follows_the_traffic or within_its_bytes or test_torch)'
# Dense tests have no transport. Those of sharing keep the GPU busy on purpose.
dense='cuda and not (grpc or aio or server or nodes or libraries'
dense+=' or sharing or by_hand or counted or holds_up or not_a_reply or beyond_a_grids)'
tests="(($tests) and not dense) or (dense and $dense)"
for tool in ${*:-memcheck initcheck racecheck synccheck}; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --show-backtrace device \
    "${PYTHON:-python3}" -m pytest -q -p no:cacheprovider -m 'not slow' -k "$tests"
done
