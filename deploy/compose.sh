#!/bin/sh
# This script runs `docker compose` with the compose files that this host needs.
# Example: deploy/compose.sh logs hotrows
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
# A folder that this user cannot enter would appear to contain no certificates.
[ ! -d secrets ] || [ -x secrets ] || fail "$PWD/secrets is another user's. Run this as that user."

# Reject Compose's own options that could change the published ports, because the TLS decision below
# would not take them into account.
case ${1:-} in -*)
  for word; do
    case $word in -f* | --file* | --env-file* | --project-directory*)
      fail "compose.sh does not take $word. Put settings in deploy/.env and deploy/compose.override.yaml." ;;
    esac
  done ;;
esac

files=compose.yaml
case ${GPU:-1} in
  0) files=$files:compose.cpu.yaml ;;
  1) ;;
  *) fail "GPU is 0 or 1, not '$GPU'. To choose a card, set GPU_ID in deploy/.env." ;;
esac
override=
if [ -e compose.override.yaml ]; then override=:compose.override.yaml; fi

# Ask Compose where the ports are published, because .env, the shell and the override file can all
# change that.
export REFUSAL=  # compose.yaml rejects a custom publish host unless this is set.
config=$(COMPOSE_FILE=$files$override docker compose config)
tls=$(printf '%s\n' "$config" | awk '$1 == "publish-tls:" { print $2 }' | tr -d "\"'")
case ${tls:-auto} in
  auto | off) ;;
  *) fail "PUBLISH_TLS is auto or off, not '$tls'." ;;
esac
# Usage: needs_tls SERVICE PORT. It succeeds if other hosts can reach the port, unless TLS is turned
# off or the operator has configured a certificate at a custom path.
needs_tls() {
  [ "$tls" != off ] && printf '%s\n' "$config" | tr -d "\"'" | awk -v name="$1:" -v port="$2" '
    /^  [^ ]/ { service = $1 }
    service != name { next }
    $1 == "-" { host = "0.0.0.0" }
    $1 == "host_ip:" { host = $2 }
    $1 == "target:" && $2 == port && host !~ /^(127\.|::1$)/ { public = 1 }
    $1 == "network_mode:" && $2 == "host" { public = 1 }
    $1 == "HOTROWS_TLS_CERT:" && $2 != "" && $2 != "/run/secrets/tls_cert" { own = 1 }
    END { exit !(public && !own) }'
}

# Certificate files turn TLS on even for a loopback port. If one of the required files is missing,
# the server fails to start.
if needs_tls hotrows 50051 ||
  [ -e secrets/server.crt ] || [ -e secrets/server.key ] || [ -e secrets/client-ca.crt ]; then
  files=$files:compose.tls.yaml
fi
if [ -e secrets/client-ca.crt ]; then files=$files:compose.mtls.yaml; fi
if needs_tls grafana 3000; then files=$files:compose.https.yaml; fi

COMPOSE_FILE=$files$override exec docker compose "$@"
