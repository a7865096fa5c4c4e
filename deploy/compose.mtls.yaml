# This file adds mutual TLS to compose.tls.yaml. compose.sh adds it if secrets/client-ca.crt exists.
services:
  hotrows:
    environment:
      HOTROWS_TLS_CLIENT_CA: /run/secrets/tls_client_ca
    secrets: [tls_client_ca]

secrets:
  tls_client_ca: {file: secrets/client-ca.crt}
