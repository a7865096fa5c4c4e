# This file defines the server, Prometheus and Grafana. `make up` generates the secrets and starts
# them. Put your settings in .env; see .env.example.
name: hotrows

# The scripts read these from `docker compose config`, which has applied .env.
x-publish:
  publish-tls: ${PUBLISH_TLS:-auto}
  publish-names: ${PUBLISH_NAMES:-localhost}

x-service: &service
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

services:
  hotrows:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        # The variable has a different name, because make sets HOTROWS_CUDA_ARCHITECTURES for the
        # host's own GPU.
        HOTROWS_CUDA_ARCHITECTURES: ${IMAGE_CUDA_ARCHITECTURES:-}
    command: [serve, --device, cuda]
    env_file:
      - {path: .env, required: false}
      # `make up` writes this file while TLS is on, so that the server cannot start without its
      # certificate.
      - {path: secrets/tls.env, required: false}
      # Plain `docker compose` would publish on PUBLISH_GRPC_HOST without TLS. To prevent that, this
      # entry expands to a missing file whose name tells the user what to do. compose.sh disables
      # the guard by setting REFUSAL to the empty string. The clearer ":?" syntax does not work,
      # because Compose 2 evaluates it even when no host is set.
      - ${PUBLISH_GRPC_HOST:+${REFUSAL-/PUBLISH_GRPC_HOST is set, so use make up or compose.sh for TLS}}/dev/null
    environment:
      HOTROWS_TOKEN_FILE: /run/secrets/token
      HOTROWS_READ_TOKEN_FILE: /run/secrets/read_token
      HOTROWS_LANE_PORT: ${PUBLISH_LANE_PORT:-50052}
    secrets: [token, read_token]
    # The metrics port takes no token, so it is not published.
    ports:
      - ${PUBLISH_GRPC_HOST:-127.0.0.1}:${PUBLISH_GRPC_PORT:-50051}:50051
      # The server advertises the lane port to clients, so the number must be the same inside and
      # outside the container.
      - ${PUBLISH_GRPC_HOST:-127.0.0.1}:${PUBLISH_LANE_PORT:-50052}:${PUBLISH_LANE_PORT:-50052}
    volumes:
      - data:/data
    # As process 1, the server would ignore a SIGTERM that came while it was starting.
    init: true
    # This allows time for the final snapshot, without which `--durability snapshots` loses writes.
    stop_grace_period: ${STOP_SECONDS:-600}s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu, compute, utility]

  # Prometheus and Grafana do not depend on hotrows, because they matter most when it is down.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.3
    # Prometheus has no login, so it is always published on loopback only.
    ports:
      - 127.0.0.1:${PUBLISH_PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  grafana:
    <<: *service
    image: grafana/grafana:12.4.11
    env_file:
      # This entry blocks plain `docker compose`, in the same way as the server's entry above.
      - ${PUBLISH_GRAFANA_HOST:+${REFUSAL-/PUBLISH_GRAFANA_HOST is set, so use make up or compose.sh for TLS}}/dev/null
    # Check the password file first, because Grafana falls back to its default password if the file
    # is empty or unreadable.
    entrypoint:
      - /bin/sh
      - -c
      - |
        grep -q . "$$GF_SECURITY_ADMIN_PASSWORD__FILE" && exec /run.sh
        echo "Grafana has no password: run make up" >&2
        exit 1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hotrows.json
      # By default, Grafana sends usage reports and downloads plugins whose versions are not pinned.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    secrets: [grafana_password]
    ports:
      - ${PUBLISH_GRAFANA_HOST:-127.0.0.1}:${PUBLISH_GRAFANA_PORT:-3000}:3000
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      start_period: 120s

secrets:
  token: {file: secrets/token}
  read_token: {file: secrets/read_token}
  grafana_password: {file: secrets/grafana_password}

volumes:
  # `make up` creates this volume. It is external, so `docker compose down --volumes` does not
  # delete the tables.
  data:
    external: true
    name: ${COMPOSE_PROJECT_NAME:-hotrows}_data
  prometheus:
  grafana:
