# This file turns on HTTPS for Grafana, which generates its own certificate. compose.sh adds the
# file when Grafana is published beyond loopback.
services:
  grafana:
    environment:
      GF_SERVER_PROTOCOL: https
    healthcheck:
      test: [CMD, curl, -fsk, --noproxy, "*", -o, /dev/null, "https://127.0.0.1:3000/api/health"]
