# This file turns on TLS for gRPC and for lanes. compose.sh adds it if the certificate or the key
# below exists, or if their ports are published beyond loopback.
services:
  hotrows:
    environment:
      HOTROWS_TLS_CERT: /run/secrets/tls_cert
      HOTROWS_TLS_KEY: /run/secrets/tls_key
      # Commands that run inside the container use this to trust the server.
      HOTROWS_TLS_CA: /run/secrets/tls_cert
    secrets: [tls_cert, tls_key]

secrets:
  tls_cert: {file: secrets/server.crt}
  tls_key: {file: secrets/server.key}
