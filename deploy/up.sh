#!/bin/sh
# This script implements `make up`. It generates any missing secrets, starts all the services, and
# waits until they are healthy.
set -eu
cd "$(dirname "$0")"

fail() {
  echo "$*" >&2
  exit 1
}

# A dangling symbolic link does not count as absent, because a write would follow the link.
is_absent() {
  [ ! -e "$1" ] && [ ! -L "$1" ]
}

config=$(./compose.sh config)
docker info >/dev/null || fail "Docker is not running, or this user may not use it."

# The folder's mode keeps the host's other users out. The files themselves must be world-readable,
# because each is mounted separately into a container whose user does not own it.
[ -d secrets ] || mkdir -m 700 secrets
chmod 700 secrets
for name in token read_token grafana_password; do
  if is_absent "secrets/$name"; then
    od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n' >"secrets/$name"
    echo "Wrote a new $PWD/secrets/$name"
  fi
done

# Usage: values_of KEY. It prints every value that the key has in the Compose configuration.
values_of() {
  printf '%s\n' "$config" | sed -n "s/^ *$1: //p" | tr -d "\"'"
}

# The certificate is self-signed, so clients use this same file as their trusted authority. It lists
# every name and address of this host.
make_certificate() {
  command -v openssl >/dev/null || fail "A published port gets TLS, whose certificate needs openssl."
  names=DNS:localhost,DNS:hotrows,IP:127.0.0.1
  for name in $({
    values_of publish-names | tr ', ' '\n\n'
    values_of host_ip
    uname -n
    hostname --fqdn 2>/dev/null || true
    hostname --all-ip-addresses 2>/dev/null | tr ' ' '\n'
  } | sort -u); do
    case $name in
      localhost | 127.0.0.1 | 0.0.0.0 | ::) ;;
      *:*) names=$names,IP:$name ;;
      *[!0-9.]*) names=$names,DNS:$name ;;
      *) names=$names,IP:$name ;;
    esac
  done
  if ! said=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
    -subj /CN=hotrows -addext "subjectAltName=$names" \
    -keyout secrets/server.key -out secrets/server.crt 2>&1); then
    rm -f secrets/server.key secrets/server.crt
    fail "openssl could not make a certificate for $names. Check PUBLISH_NAMES. It said: $said"
  fi
  echo "Wrote a new $PWD/secrets/server.crt, for $names"
}
tls=$(values_of file | sed -n '/secrets\/server\.crt$/p')
if [ -n "$tls" ] && is_absent secrets/server.crt && is_absent secrets/server.key; then
  make_certificate
fi
rm -f secrets/tls.env
[ -z "$tls" ] || echo HOTROWS_TLS_CERT=/run/secrets/tls_cert >secrets/tls.env

for file in secrets/*; do
  # chmod would follow a symbolic link, and expose a file outside the protected folder.
  [ ! -L "$file" ] || fail "$PWD/$file is a link. Put a copy there instead."
  { [ -f "$file" ] && [ -s "$file" ]; } || fail "$PWD/$file is empty, or not a file. Remove it."
  chmod 444 "$file"
done
if [ -n "$tls" ]; then
  for name in server.crt server.key; do
    [ -e "secrets/$name" ] || fail "TLS needs $PWD/secrets/$name too."
  done
fi
# The containers' users cannot read the files of a clone that was made under a strict umask.
chmod -R a+rX prometheus grafana

# Attestations differ between builds. With them, an unchanged image could look new, and Compose
# would restart the server unnecessarily.
export BUILDX_NO_DEFAULT_ATTESTATIONS=1
./compose.sh build || fail "The image did not build. The cause is above."

# Compose does not create an external volume. This changes nothing if it exists.
volume=$(printf '%s\n' "$config" | awk '
  /^[^ ]/ { section = $1 }
  /^  [^ ]/ { entry = $1 }
  section == "volumes:" && entry == "data:" { found[$1] = $2 }
  END { if (found["external:"] == "true") print found["name:"] }')
[ -z "$volume" ] || docker volume create "$volume" >/dev/null
if ! said=$(./compose.sh up --detach 2>&1); then
  printf '%s\n' "$said" >&2
  case $said in
    *nvidia*) echo "A GPU needs the NVIDIA Container Toolkit. To run without one: make up GPU=0" >&2 ;;
  esac
  fail "The containers did not start. See above, and docs/deploying.md."
fi
# The timeout is longer than the start period of the image's health check, which allows for a long
# recovery.
if ! ./compose.sh up --detach --wait --wait-timeout 1860; then
  ./compose.sh logs --tail 20 >&2 || true
  fail "It did not become healthy. See above, and docs/deploying.md."
fi

scheme=$(values_of GF_SERVER_PROTOCOL)
cat <<END

Dashboard  ${scheme:-http}://$(./compose.sh port grafana 3000) as admin, with the password in $PWD/secrets/grafana_password
Alerts     http://$(./compose.sh port prometheus 9090)/alerts
gRPC       $(./compose.sh port hotrows 50051), with the token in $PWD/secrets/token or $PWD/secrets/read_token
END
[ -z "$tls" ] || echo "TLS        Clients must trust $PWD/secrets/server.crt, or the authority that signed it."
[ -z "$tls" ] || [ "$(values_of publish-tls)" != off ] ||
  echo "           PUBLISH_TLS is off, but TLS stays on until you delete server.crt and server.key."
