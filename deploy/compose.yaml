# `make up` writes the secrets and starts this. Settings go in .env: see .env.example.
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
        # Under another name, since make sets the usual one to suit the host's own GPU.
        HOTROWS_CUDA_ARCHITECTURES: ${IMAGE_CUDA_ARCHITECTURES:-}
    command: [serve, --device, cuda]
    env_file:
      - {path: .env, required: false}
      # `make up` writes it while TLS is on, so that the server does not start without its certificate.
      - {path: secrets/tls.env, required: false}
      # Plain `docker compose` would publish on that host without TLS, so it is sent to a missing file
      # whose name says what to do. compose.sh sets REFUSAL to nothing. The clearer form with ":?"
      # will not do, since Compose 2 evaluates it even when no host is set.
      - ${PUBLISH_GRPC_HOST:+${REFUSAL-/PUBLISH_GRPC_HOST is set, so use make up or compose.sh for TLS}}/dev/null
    environment:
      HOTROWS_TOKEN_FILE: /run/secrets/token
      HOTROWS_READ_TOKEN_FILE: /run/secrets/read_token
      HOTROWS_LANE_PORT: ${PUBLISH_LANE_PORT:-50052}
    secrets: [token, read_token]
    # The metrics port takes no token, so it is not published.
    ports:
      - ${PUBLISH_GRPC_HOST:-127.0.0.1}:${PUBLISH_GRPC_PORT:-50051}:50051
      # The server tells clients this port's number, so it is the same inside and out.
      - ${PUBLISH_GRPC_HOST:-127.0.0.1}:${PUBLISH_LANE_PORT:-50052}:${PUBLISH_LANE_PORT:-50052}
    volumes:
      - data:/data
    # As process 1, the server would ignore a SIGTERM that came while it was starting.
    init: true
    # For the last snapshot, without which `--durability snapshots` loses writes.
    stop_grace_period: ${STOP_SECONDS:-600}s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu, compute, utility]

  # Neither of these waits for hotrows: they matter most when it is down.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.3
    # It has no login, so no variable moves it off loopback.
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
      # This refuses plain `docker compose`, as for the server.
      - ${PUBLISH_GRAFANA_HOST:+${REFUSAL-/PUBLISH_GRAFANA_HOST is set, so use make up or compose.sh for TLS}}/dev/null
    # Grafana takes an empty or unreadable file to mean its default password.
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
      # Left alone, it calls home, and downloads plugins that nothing pins.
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
  # `make up` creates it. As it is external, `docker compose down --volumes` leaves the tables.
  data:
    external: true
    name: ${COMPOSE_PROJECT_NAME:-hotrows}_data
  prometheus:
  grafana:
