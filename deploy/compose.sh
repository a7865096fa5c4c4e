#!/bin/sh
# `docker compose`, with the files that this host needs: deploy/compose.sh logs hotrows
set -eu
cd "$(dirname "$0")"

fail() {
  echo "$*" >&2
  exit 1
}

command -v docker >/dev/null ||
  fail "There is no docker on PATH. Install Docker Engine and its compose plugin: see docs/deploying.md."
docker compose version >/dev/null 2>&1 ||
  fail "Docker has no compose plugin. Install version 2.24 or later: see docs/deploying.md."
# From outside, a closed folder looks like one with no certificates.
[ ! -d secrets ] || [ -x secrets ] || fail "$PWD/secrets is another user's. Run this as that user."

files=compose.yaml
case ${GPU:-1} in
  0) files=$files:compose.cpu.yaml ;;
  1) ;;
  *) fail "GPU is 0 or 1, not '$GPU'. To choose a card, set GPU_ID in deploy/.env." ;;
esac
override=
if [ -e compose.override.yaml ]; then override=:compose.override.yaml; fi

# Compose itself says where the ports go, since .env, the shell and the override can all move them.
export RUN_BY_COMPOSE_SH=true
config=$(COMPOSE_FILE=$files$override docker compose config)
tls=$(printf '%s\n' "$config" | awk '$1 == "publish-tls:" { print $2 }' | tr -d "\"'")
case ${tls:-auto} in
  auto | off) ;;
  *) fail "PUBLISH_TLS is auto or off, not '$tls'." ;;
esac
# Takes a container's port, and succeeds if it is published beyond loopback and TLS is not off.
needs_tls() {
  [ "$tls" != off ] && printf '%s\n' "$config" | awk -v port="$1" '
    $1 == "-" { host = "0.0.0.0" }
    $1 == "host_ip:" { host = $2 }
    $1 == "target:" && $2 == port && host !~ /^(127\.|[^:0-9a-f]?::1[^:0-9a-f]?$)/ { public = 1 }
    END { exit !public }'
}

# Certificates turn TLS on wherever the port is. If one of the files is missing, the start fails.
if needs_tls 50051 ||
  [ -e secrets/server.crt ] || [ -e secrets/server.key ] || [ -e secrets/client-ca.crt ]; then
  files=$files:compose.tls.yaml
fi
if [ -e secrets/client-ca.crt ]; then files=$files:compose.mtls.yaml; fi
if needs_tls 3000; then files=$files:compose.https.yaml; fi

COMPOSE_FILE=$files$override exec docker compose "$@"
