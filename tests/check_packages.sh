#!/usr/bin/env bash
# This script installs the committed source as a user would, and then serves a lookup with TLS from
# outside the checkout. It needs a package index, so `make test` does not run it. PYTHON, CXX,
# HOTROWS_CUDA and HOTROWS_OPENSSL configure the build.
#
#   tests/check_packages.sh wheel   from a wheel that is built from the source archive
#   tests/check_packages.sh git     straight from the repository
set -euo pipefail
way=${1:?usage: check_packages.sh wheel|git}
root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$work"' EXIT
cd "$work"

# All the environments share one pip, because installing each copy takes seconds.
"${PYTHON:-python3}" -m venv tools
install() {
  "${PYTHON:-python3}" -m venv --without-pip "$1"
  tools/bin/pip --python "$1/bin/python" install --quiet --no-compile "$2"
}

if [ "$way" = wheel ]; then
  git clone -q "$root" source
  tools/bin/pip install --quiet build
  tools/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
  install server dist/hotrows-*.whl
else
  install server "git+file://$root"
fi
server/bin/python -c 'import sys; from hotrows_server._native import cuda_build
print("Python", sys.version.split()[0], "has hotrows with", cuda_build() or "no CUDA")'

CC=false CXX=false install client "git+file://$root#subdirectory=client"
if client/bin/python -c 'import hotrows_server' 2>/dev/null; then
  echo "hotrows-client holds the server too"
  exit 1
fi

transport=lane
if [ "${HOTROWS_OPENSSL:-}" = OFF ]; then
  transport="grpc: the server was built without OpenSSL's headers"
  [[ $(server/bin/hotrows doctor --json || true) == *libssl-dev* ]] \
    || { echo "hotrows doctor does not say how to get OpenSSL"; exit 1; }
fi

openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=hotrows -addext subjectAltName=IP:127.0.0.1 \
  -keyout server.key -out server.crt 2>/dev/null
: >server.log  # The loop below may read it before the background job has opened it.
server/bin/hotrows serve --in-memory --listen 127.0.0.1:0 --metrics off \
  --tls-cert server.crt --tls-key server.key 2>server.log &
server=$!
for _ in $(seq 1200); do
  address=$(sed -n 's/.*listening on \([^;]*\);.*/\1/p' server.log)
  [ -z "$address" ] || break
  sleep 0.1
done
[ -n "$address" ] || { cat server.log; exit 1; }
for from in server client; do
  "$from/bin/python" - "$address" "$from" "$transport" <<'EOF'
import sys
import time
import hotrows

with hotrows.connect(sys.argv[1], tls=hotrows.TLS(ca="server.crt")) as db:
    table = db.create_table(sys.argv[2], dim=2, num_rows=4)
    for _ in range(600):  # A lane is opened in the background.
        if db.transport.startswith(sys.argv[3]):
            break
        time.sleep(0.1)
    table.put([1], [[3, 4]])
    assert table[[1, 0]].tolist() == [[3, 4], [0, 0]]
    assert db.transport.startswith(sys.argv[3]), db.transport
    print(sys.argv[2], "looked up a row with", hotrows.__file__, "by", db.transport)
EOF
done
kill "$server"
wait "$server"
server=
