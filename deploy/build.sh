#!/usr/bin/env bash
# The image's build steps, apart from the Dockerfile so that they also run without a container
# engine. Installs hotrows, with its CUDA backend, into a new virtual environment at PREFIX.
# EXTRAS=plot leaves out NVIDIA's libraries, which are gigabytes.
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 PREFIX" >&2; exit 2; }
prefix=$1
root=$(cd "$(dirname "$0")/.." && pwd)
for tool in nvcc cuobjdump; do
  command -v $tool >/dev/null || { echo "$tool, of the CUDA toolkit, is not on PATH" >&2; exit 1; }
done

"${PYTHON:-python3}" -m venv "$prefix"
# The architectures are never taken from the GPU at hand: the image runs on another.
HOTROWS_CUDA=ON "$prefix/bin/pip" install --quiet --constraint "$root/deploy/constraints.txt" \
  "$root[${EXTRAS:-cuda12,plot}]"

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
