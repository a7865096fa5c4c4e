#!/usr/bin/env bash
# Runs any of `thread`, `address` and `fuzz`; by default all. It needs clang 16 or later, as CXX.
set -euo pipefail
cd "$(dirname "$0")/../.."
CXX=${CXX:-clang++}

# Takes the sanitizers, and the program's source.
build() {
  out=build/lanes-$check
  mkdir -p "$out"
  local flags=(-std=c++20 -O1 -g -Inative -pthread -DHOTROWS_OPENSSL -fno-sanitize-recover=all
    "-fsanitize=$1")
  # A folder at a time, as in CI's build, since most of a file's time goes on standard headers.
  rm -f "$out"/*.cpp "$out"/*.o
  for folder in base memory device table request wire executor engine search calls lanes \
    cpu/read cpu/write cpu/search cpu; do
    printf '#include "%s"\n' $(cd native && echo $folder/*.cpp) >"$out/${folder//\//_}.cpp"
  done
  cp "$2" "$out/main.cpp"
  printf '%s\n' "$out"/*.cpp | xargs -P "$(nproc)" -I{} "$CXX" "${flags[@]}" -Itests/native -c {} -o {}.o
  "$CXX" "${flags[@]}" "$out"/*.o -lssl -lcrypto -o "$out/program"
}

for check in ${*:-thread address fuzz}; do
  case $check in
    thread) build thread tests/native/stress.cpp ;;
    address) build address,undefined tests/native/stress.cpp ;;
    fuzz) build fuzzer,address,undefined tests/native/fuzz.cpp ;;
    *) echo "There is no check $check: try thread, address or fuzz." >&2 && exit 2 ;;
  esac
  if [ "$check" = fuzz ]; then
    mkdir -p "$out/corpus"
    HOTROWS_FUZZ_SEEDS=$out/corpus "$out/program" -max_total_time="${FUZZ_SECONDS:-600}" \
      -max_len=2048 -artifact_prefix="$out/" "$out/corpus"
  else
    TSAN_OPTIONS=halt_on_error=1 "$out/program" "${STRESS_SECONDS:-60}"
  fi
done
