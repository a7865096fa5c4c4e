"""These tests run `make up` on a simulated host that has only coreutils and a fake docker."""

import platform
import re
import shlex
import stat

import pytest
from deploy_support import compose_command, compose_config, fresh_clone, run

import hotrows
from examples.local_server import LocalServer
from support import need_tool

SECRETS = ["grafana_password", "read_token", "token"]
# The fake docker records each call, fails the calls that match $FAIL, and passes `config` to the
# real Compose.
DOCKER = """#!/bin/sh
echo "${COMPOSE_FILE:-} $*" >>"$CALLS"
case "$*" in
  ${FAIL:-none}) echo "${SAID:-}" >&2; exit 1 ;;
  "compose config") exec COMPOSE config ;;
  "compose port"*) echo "127.0.0.1:$4" ;;
esac
"""
TOOLS = "awk cat chmod dirname hostname mkdir od openssl rm sed sort tr uname"


class Host:
    """A `Host` is a fresh copy of deploy/ with a fake docker on its PATH."""

    def __init__(self, folder):
        self.deploy = fresh_clone(folder)
        self.secrets = self.deploy / "secrets"
        self.bin = folder / "bin"
        self.bin.mkdir()
        for name in TOOLS.split():
            (self.bin / name).symlink_to(need_tool(name))
        compose = shlex.join(compose_command())
        (self.bin / "docker").write_text(DOCKER.replace("COMPOSE c", f"{compose} c"))
        (self.bin / "docker").chmod(0o755)
        self._calls = folder / "calls"

    def environment(self):
        return {"PATH": self.bin, "CALLS": self._calls}

    def make(self, *arguments, **env):
        self._calls.write_text("")
        env |= self.environment()
        return run(need_tool("make"), *arguments, cwd=self.deploy.parent, env=env)

    def calls(self):
        return self._calls.read_text()

    def files_given_to(self, command):
        return re.findall(rf"(?m)^(\S+) compose {command}\b", self.calls())

    def values(self):
        return {file.name: file.read_text() for file in self.secrets.iterdir()}

    def add(self, *names):
        self.secrets.mkdir(exist_ok=True)
        for name in names:
            (self.secrets / name).write_text("services: {}" if "yaml" in name else "mine")
            (self.secrets / name).chmod(0o600)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def compose_files(overrides):
    return ":".join(["compose.yaml", *(f"compose.{name}.yaml" for name in overrides)])


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_it_writes_secrets_once_and_does_not_print_them(host):
    config = host.deploy / "prometheus/prometheus.yml"
    config.chmod(0o600)
    done = host.make("up")
    assert done.returncode == 0, done.stderr
    assert host.files_given_to("up .*--wait") == ["compose.yaml"]
    assert "http://127.0.0.1:3000" in done.stdout
    assert re.search(r"(?s) volume create hotrows_data\n.* compose up", host.calls())
    first = host.values()
    assert sorted(first) == SECRETS and len(set(first.values())) == 3
    for name, value in first.items():
        assert re.fullmatch("[0-9a-f]{64}", value) and value not in done.stdout + done.stderr
        assert str(host.secrets / name) in done.stdout
        assert mode(host.secrets / name) == 0o444
    assert (mode(host.secrets), mode(config)) == (0o700, 0o644)

    (host.secrets / "token").unlink()
    assert host.make("up").returncode == 0
    assert [name for name, value in host.values().items() if value != first[name]] == ["token"]


@pytest.mark.parametrize(
    ("gpu", "added", "overrides"),
    [
        ("0", [], ["cpu"]),
        ("1", ["server.crt", "server.key"], ["tls"]),
        ("0", ["server.crt", "server.key", "client-ca.crt"], ["cpu", "tls", "mtls"]),
        ("1", ["../compose.override.yaml"], ["override"]),
    ],
)
def test_it_chooses_the_compose_files(host, gpu, added, overrides):
    host.add(*added)
    for target in ("up", "down"):
        assert host.make(target, f"GPU={gpu}").returncode == 0
        assert set(host.files_given_to(target)) == {compose_files(overrides)}
    assert {mode(file) for file in host.secrets.iterdir()} == {0o444}
    assert mode(host.secrets) == 0o700


def published_on(host, address, *lines):
    settings = [f"PUBLISH_GRPC_HOST={address}", *lines]
    (host.deploy / ".env").write_text("".join(f"{line}\n" for line in settings))


def test_a_public_port_gets_a_certificate_that_clients_accept(host):
    published_on(host, "0.0.0.0", "PUBLISH_NAMES=rows.example.org, 203.0.113.7")
    done = host.make("up")
    assert done.returncode == 0, done.stderr
    assert set(host.files_given_to("up")) == {"compose.yaml:compose.tls.yaml"}
    cert, key = host.secrets / "server.crt", host.secrets / "server.key"
    assert f"Clients must trust {cert}" in done.stdout
    names = run(
        need_tool("openssl"), "x509", "-in", cert, "-noout", "-ext", "subjectAltName"
    ).stdout
    for name in ("DNS:hotrows", "DNS:rows.example.org", "IP Address:203.0.113.7", platform.node()):
        assert name in names
    with (
        LocalServer("--device", "cpu", "--tls-cert", str(cert), "--tls-key", str(key)) as server,
        hotrows.connect(server.address, tls=hotrows.TLS(ca=cert)) as db,
    ):
        assert db.tables() == []
    first = host.values()
    assert host.make("up").returncode == 0 and host.values() == first


@pytest.mark.parametrize(
    ("address", "lines", "overrides"),
    [
        ("192.0.2.1", [], ["tls"]),
        ("[::]", [], ["tls"]),
        ("[2001:db8::1]", [], ["tls"]),
        ("127.0.0.2", [], []),
        ("[::1]", [], []),
        ("0.0.0.0", ["PUBLISH_TLS=off", "PUBLISH_GRAFANA_HOST=0.0.0.0"], []),
        ("127.0.0.1", ["PUBLISH_GRAFANA_HOST=0.0.0.0"], ["https"]),
    ],
)
def test_tls_is_on_beyond_loopback_unless_it_is_turned_off(host, address, lines, overrides):
    published_on(host, address, *lines)
    done = host.make("up")
    assert done.returncode == 0, done.stderr
    assert set(host.files_given_to("up")) == {compose_files(overrides)}
    assert ("server.crt" in host.values()) == ("tls" in overrides)
    assert ("Dashboard  https://" in done.stdout) == ("https" in overrides)


def test_a_port_that_the_override_or_the_shell_publishes_gets_tls_too(host):
    assert host.make("down", PUBLISH_GRPC_HOST="0.0.0.0").returncode == 0
    assert host.files_given_to("down") == [compose_files(["tls"])]
    for service in ("{ports: ['6000:50051']}", "{network_mode: host, ports: !reset []}"):
        (host.deploy / "compose.override.yaml").write_text(f"services: {{hotrows: {service}}}")
        assert host.make("down").returncode == 0
        assert host.files_given_to("down") == [compose_files(["tls", "override"])]
    done = run(host.deploy / "compose.sh", "--env-file=other", "up", env=host.environment())
    assert done.returncode and "does not take --env-file" in done.stderr


def test_plain_docker_compose_cannot_start_a_server_without_the_tls_that_it_had(host):
    def certificate_that_plain_compose_asks_for():
        assert host.make("up").returncode == 0
        server = compose_config(host.deploy)["services"]["hotrows"]
        return server["environment"].get("HOTROWS_TLS_CERT")

    host.add("server.crt", "server.key")
    assert certificate_that_plain_compose_asks_for() == "/run/secrets/tls_cert"
    for name in ("server.crt", "server.key"):
        (host.secrets / name).unlink()
    assert certificate_that_plain_compose_asks_for() is None


def test_a_certificate_at_the_operators_own_path_is_not_replaced(host):
    published_on(host, "0.0.0.0", "HOTROWS_TLS_CERT=/mine/crt", "HOTROWS_TLS_KEY=/mine/key")
    assert host.make("up").returncode == 0
    assert set(host.files_given_to("up")) == {"compose.yaml"} and sorted(host.values()) == SECRETS


@pytest.mark.parametrize(
    ("override", "created"),
    [
        ("volumes: {data: {name: tables}}", ["tables"]),
        ("volumes: {data: {external: false, driver_opts: {o: bind, device: /mnt}}}", []),
        (
            "volumes: {my_data: {}}\nservices: {hotrows: {volumes: ['my_data:/in']}}",
            ["hotrows_data"],
        ),
    ],
)
def test_it_creates_the_volume_that_an_override_names(host, override, created):
    (host.deploy / "compose.override.yaml").write_text(override)
    assert host.make("up").returncode == 0
    assert re.findall(r"volume create (.*)", host.calls()) == created


def test_bad_tls_settings_are_named(host):
    published_on(host, "0.0.0.0", "PUBLISH_TLS=false")
    assert "PUBLISH_TLS is auto or off, not 'false'" in refused(host)
    published_on(host, "0.0.0.0", "PUBLISH_NAMES=300.1.1.1")
    assert "Check PUBLISH_NAMES" in refused(host) and sorted(host.values()) == SECRETS
    (host.bin / "openssl").unlink()
    assert "needs openssl" in refused(host)


def refused(host, *arguments, **env):
    done = host.make("up", *arguments, **env)
    assert done.returncode != 0 and host.files_given_to("up") == []
    return done.stderr


def test_it_says_what_the_host_lacks(host):
    assert "GPU is 0 or 1" in refused(host, "GPU=no")
    assert "no compose plugin" in refused(host, FAIL="compose version")
    assert "Docker is not running" in refused(host, FAIL="info")
    (host.bin / "docker").unlink()
    assert "no docker on PATH" in refused(host)
    assert not host.secrets.exists()


@pytest.mark.parametrize("name", ["server.crt", "server.key"])
def test_an_incomplete_set_of_tls_files_is_rejected(host, name):
    host.add(name)
    assert "TLS needs" in refused(host)


def test_an_empty_secret_is_rejected(host):
    host.add()
    (host.secrets / "token").touch()
    assert "token is empty" in refused(host)


def test_a_linked_key_is_not_opened_to_others(host):
    host.add("server.crt", "../private.key")
    (host.secrets / "server.key").symlink_to("../private.key")
    assert "server.key is a link" in refused(host)
    assert mode(host.deploy / "private.key") == 0o600


def test_a_start_that_does_not_become_healthy_shows_the_logs(host):
    done = host.make("up", FAIL="*--wait*")
    assert done.returncode != 0 and "Dashboard" not in done.stdout and host.files_given_to("logs")


def test_nvidias_toolkit_is_blamed_only_when_docker_asks_for_it(host):
    for step, said, blamed in (
        ("compose build", "pip could not install nvidia-cudnn-cu12", False),
        ("compose up*", "port is already allocated", False),
        ("compose up*", 'could not select device driver "nvidia"', True),
    ):
        done = host.make("up", FAIL=step, SAID=said)
        assert done.returncode != 0 and said in done.stderr
        assert ("NVIDIA Container Toolkit" in done.stderr) == blamed
