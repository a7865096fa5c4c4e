#!/usr/bin/env bash
# Runs the tests that use the CUDA backend in their own process under compute-sanitizer's tools.
set -euo pipefail
cd "$(dirname "$0")/.."
export HOTROWS_TEST_REQUIRE_GPU=1

# Left out: tests that use CUDA's profiler, which cannot attach beside the sanitizer, and those
# with so many or such long kernels that it would take many minutes.
tests='((cuda and local) or test_gpu_arrays or (test_batching and cuda)) and not share'
tests+=' and not (test_concurrency or small_steps or callers_stream or long_read or past_the_message'
tests+=' or many_ids or stateful or follows_the_traffic or within_its_bytes or test_torch)'
# Dense tests have no transport. Those of sharing keep the GPU busy on purpose, and racecheck does
# not finish those with threads.
dense='cuda and not (grpc or aio or server or nodes or libraries'
dense+=' or sharing or by_hand or counted or holds_up or not_a_reply or beyond_a_grids or threads or one_version)'

# Takes the tool, a choice of tests by keyword, and where they are. The two sets are told apart by
# folder, as "dense" is also a kind of table.
check() {
  local tool=$1 chosen=$2 libraries=
  # These two check our kernels alone. initcheck misses what cuBLASLt stores through Hopper's copy
  # engine, and racecheck takes far too long over NVIDIA's kernels.
  if [[ $tool = initcheck || $tool = racecheck ]]; then
    chosen="($chosen) and not (bare or does_the_work or used_on_request or timed or stem)" libraries=off
  fi
  HOTROWS_CUBLASLT=$libraries HOTROWS_CUDNN=$libraries \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --show-backtrace device \
    "${PYTHON:-python3}" -m pytest -q -p no:cacheprovider -m 'not slow' -k "$chosen" "$3"
}

for tool in ${*:-memcheck initcheck racecheck synccheck}; do
  check "$tool" "$tests" --ignore=tests/dense
  check "$tool" "$dense" tests/dense
done
