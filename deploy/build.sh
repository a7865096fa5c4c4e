#!/usr/bin/env bash
# This script is the image's build step. It installs hotrows, with the extras in $EXTRAS, into a new
# virtual environment at PREFIX, and checks that the result has code for each GPU architecture.
set -euo pipefail
prefix=${1:?usage: build.sh PREFIX}
root=$(cd "$(dirname "$0")/.." && pwd)

python3 -m venv "$prefix"
echo "Compiling hotrows, which takes several minutes."
HOTROWS_CUDA=ON HOTROWS_OPENSSL=ON "$prefix/bin/pip" install --quiet --no-cache-dir \
  --constraint "$root/deploy/constraints.txt" "$root[$EXTRAS]"
# Set the mode explicitly, because the server's user cannot read the files of a clone that was made
# under a strict umask.
install -m 444 "$root/deploy/healthcheck.py" "$prefix/bin/"

module=$("$prefix/bin/python" -I -c 'from hotrows_server import _native; print(_native.__file__)')
architectures=${HOTROWS_CUDA_ARCHITECTURES:-80;86;89;90}
code=$(cuobjdump --list-elf --list-ptx "$module")
for architecture in ${architectures//;/ }; do
  grep -q "sm_${architecture%-*}\.cubin" <<<"$code" \
    || { echo "the build holds no code for sm_$architecture" >&2; exit 1; }
done
grep -q '\.ptx$' <<<"$code" || { echo "the build holds no PTX, for newer GPUs" >&2; exit 1; }
echo "Built with $(nvcc --version | grep -o 'release [0-9.]*'):" \
  $(grep -oE 'sm_[0-9]+\.(cubin|ptx)' <<<"$code" | sort -u)
