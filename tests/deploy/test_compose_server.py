"""These tests run a real server with its container's command, environment and health check."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from deploy_support import (
    DEPLOY,
    compose_config,
    fresh_clone,
    image,
    image_environment,
    run,
    sign_own_certificate,
)

import hotrows
import hotrows_server
from support import T, make, on_lane, until

TOKEN, READ_TOKEN = "a1" * 32, "b2" * 32


@pytest.fixture
def deploy(tmp_path):
    deploy = fresh_clone(tmp_path)
    (deploy / "secrets").mkdir()
    (deploy / "secrets/token").write_text(TOKEN)
    (deploy / "secrets/read_token").write_text(READ_TOKEN)
    return deploy


def environment(service=()):
    # This interpreter's folder replaces the image's folder on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HOTROWS_")}
    return ours | image_environment() | dict(service) | {"PATH": path}


def container(deploy, *overrides):
    """Return the server's command and environment, with the secrets at their host paths."""
    config = compose_config(deploy, *overrides)
    service = config["services"]["hotrows"]
    files = {s["target"]: config["secrets"][s["source"]]["file"] for s in service["secrets"]}
    env = environment(
        {key: files.get(value, value) for key, value in service["environment"].items()}
    )
    env |= {"HOTROWS_LISTEN": "127.0.0.1:0", "HOTROWS_METRICS": "127.0.0.1:0"}
    env |= {"HOTROWS_LANE_PORT": "0"}
    return [*json.loads(image("ENTRYPOINT")[0]), *service["command"]], env


@contextlib.contextmanager
def running(deploy, *overrides):
    """Yield the server's gRPC and metrics ports, and its log."""
    command, env = container(deploy, *overrides)
    log = deploy / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, cwd=deploy, stderr=file)
    try:
        patterns = (r"listening on \S+:(\d+)", r"metrics at \S+:(\d+)")

        def started():
            assert process.poll() is None, log.read_text()
            return all(re.search(pattern, log.read_text()) for pattern in (*patterns, r"\bready\b"))

        until(started, 120)
        yield *(re.search(pattern, log.read_text())[1] for pattern in patterns), log
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()


def health_check(port):
    command = json.loads(image("HEALTHCHECK")[0].partition(" CMD ")[2])
    env = environment({"HOTROWS_METRICS": f"0.0.0.0:{port}"})
    return run(*command[:-1], DEPLOY / Path(command[-1]).name, env=env)


def test_it_serves_each_token_is_healthy_and_saves_its_tables_as_it_stops(deploy, device):
    (deploy / ".env").write_text("HOTROWS_DURABILITY=snapshots\n")
    with running(deploy, *(["cpu"] if device == "cpu" else [])) as (port, metrics, _):
        address = f"127.0.0.1:{port}"
        with hotrows.connect(address, token=TOKEN) as db:
            assert make(db)[[2, 0]].tolist() == [T[2], T[0]]
            assert db._status().durability == "snapshots"
        with hotrows.connect(address, token=READ_TOKEN) as db:
            assert db.table("T")[[1]].tolist() == [T[1]]
            with pytest.raises(hotrows.Denied):
                db.drop_table("T")
        with hotrows.connect(address, token="wrong") as db, pytest.raises(hotrows.Denied):
            db.tables()
        assert health_check(metrics).returncode == 0
    # The server's working directory serves as the volume.
    with hotrows_server.open(deploy / "hotrows-data", device="cpu") as db:
        assert db.table("T")[[2, 0]].tolist() == [T[2], T[0]]


def test_mutual_tls_with_the_example_settings(deploy):
    secrets = deploy / "secrets"
    cert, key = secrets / "server.crt", secrets / "server.key"
    sign_own_certificate(cert, key)
    (secrets / "client-ca.crt").write_bytes(cert.read_bytes())
    (deploy / ".env").write_text(re.sub(r"(?m)^#(?=\w)", "", (deploy / ".env.example").read_text()))
    (deploy / "hotrows-data").mkdir()  # A read-only server does not create its data directory.

    with running(deploy, "cpu", "tls", "mtls") as (port, metrics, log):
        address = f"127.0.0.1:{port}"
        with hotrows.connect(
            address, token=TOKEN, tls=hotrows.TLS(ca=cert, cert=cert, key=key)
        ) as db:
            assert on_lane(db).tables() == []
            with pytest.raises(hotrows.Denied, match="read-only"):
                make(db)
        with (
            hotrows.connect(address, token=TOKEN, tls=hotrows.TLS(ca=cert), timeout=0.5) as db,
            pytest.raises(hotrows.Error),
        ):
            db.tables()
        assert health_check(metrics).returncode == 0
        assert json.loads(log.read_text().splitlines()[0])


def test_without_a_gpu_it_exits_and_says_so(deploy):
    command, env = container(deploy)
    done = run(*command, cwd=deploy, env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode > 0
    assert re.search("CUDA|GPU|driver", done.stderr) and "Traceback" not in done.stderr


def test_without_its_secrets_it_does_not_start(deploy):
    command, env = container(deploy, "cpu")
    for file in (deploy / "secrets").iterdir():
        file.unlink()
    done = run(*command, cwd=deploy, env=env)
    assert done.returncode > 0
    assert "TOKEN_FILE" in done.stderr and "Traceback" not in done.stderr


def test_the_health_check_fails_on_503_and_on_silence():
    class Unhealthy(BaseHTTPRequestHandler):
        """`Unhealthy` answers every request with status 503."""

        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Unhealthy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = health_check(server.server_port)
        assert done.returncode == 1 and done.stdout.startswith("503")
        # The socket then refuses connections, but stays bound so that no other test takes the port.
        server.socket.shutdown(socket.SHUT_RDWR)
        done = health_check(server.server_port)
        assert done.returncode == 1 and "no answer" in done.stderr
