# HTTPS for Grafana, which then makes a certificate for itself. compose.sh adds this file when
# Grafana is published beyond loopback.
services:
  grafana:
    environment:
      GF_SERVER_PROTOCOL: https
    healthcheck:
      test: [CMD, curl, -fsk, --noproxy, "*", -o, /dev/null, "https://127.0.0.1:3000/api/health"]
