# TLS on the gRPC port. compose.sh adds this file once either of the two files below is there, or
# the port is published beyond loopback.
services:
  hotrows:
    environment:
      HOTROWS_TLS_CERT: /run/secrets/tls_cert
      HOTROWS_TLS_KEY: /run/secrets/tls_key
      # For the commands that are run inside the container.
      HOTROWS_TLS_CA: /run/secrets/tls_cert
    secrets: [tls_cert, tls_key]

secrets:
  tls_cert: {file: secrets/server.crt}
  tls_key: {file: secrets/server.key}
