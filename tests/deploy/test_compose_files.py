"""These tests check the settings in the compose files and the Dockerfile that operators rely on."""

import re
from pathlib import Path

import pytest
from deploy_support import (
    DEPLOY,
    LOCAL,
    compose_config,
    fresh_clone,
    image,
    image_environment,
    plain_compose,
    read_yaml,
    run,
    stages,
)

from support import ROOT, need_tool


@pytest.fixture
def deploy(tmp_path):
    return fresh_clone(tmp_path)


def published(services):
    return {
        (name, port["host_ip"], int(port["published"]))
        for name, service in services.items()
        for port in service["ports"]
    }


@pytest.mark.parametrize("backend", [[], ["cpu"]], ids=["gpu", "cpu"])
@pytest.mark.parametrize("tls", [[], ["tls"], ["tls", "mtls"]], ids=["plain", "tls", "mtls"])
def test_each_combination_is_closed_and_unprivileged(deploy, backend, tls):
    services = compose_config(deploy, *backend, *tls)["services"]
    assert published(services) == {
        ("hotrows", "127.0.0.1", 50051),
        ("hotrows", "127.0.0.1", 50052),
        ("grafana", "127.0.0.1", 3000),
        ("prometheus", "127.0.0.1", 9090),
    }
    for service in services.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert service["restart"] == "unless-stopped" and service["logging"]["options"]["max-size"]
        mounted = {secret["target"] for secret in service.get("secrets", [])}
        for name, value in service.get("environment", {}).items():
            assert value in mounted or not re.search("TOKEN|PASSWORD|TLS|INSECURE", name)
        for mount in service["volumes"]:
            assert mount["type"] == "volume" or (
                mount["read_only"] and Path(mount["source"]).is_dir()
            )
    server = services["hotrows"]
    assert server["command"] == ["serve", "--device", "cpu" if backend else "cuda"]
    if backend:
        assert "deploy" not in server
    else:
        (gpu,) = server["deploy"]["resources"]["reservations"]["devices"]
        assert gpu["driver"] == "nvidia" and {"compute", "utility"} < set(gpu["capabilities"])
    (data,) = server["volumes"]
    assert (data["source"], [data["target"]]) == ("data", image("WORKDIR"))


def test_settings_come_from_the_env_file(deploy):
    config = compose_config(deploy)
    assert f"`{config['volumes']['data']['name']}`" in (ROOT / "docs/deploying.md").read_text()
    before = config["services"]
    example = re.sub(r"(?m)^#(?=\w)", "", (deploy / ".env.example").read_text())
    (deploy / ".env").write_text(example)
    services = compose_config(deploy)["services"]
    server = services["hotrows"]
    assert published(services) == published(before)
    assert server["stop_grace_period"] == before["hotrows"]["stop_grace_period"]
    assert server["stop_grace_period"] == "10m0s"
    assert server["environment"]["HOTROWS_DURABILITY"] == "sync"
    assert server["environment"]["HOTROWS_MEMORY"] == "8GiB"
    assert server["build"]["args"] == {"HOTROWS_CUDA_ARCHITECTURES": "86"}


@pytest.mark.parametrize(("port", "service"), [("GRPC", "hotrows"), ("GRAFANA", "grafana")])
def test_a_variable_opens_one_service(deploy, port, service):
    (deploy / ".env").write_text(f"PUBLISH_{port}_HOST=0.0.0.0\n")
    ports = published(compose_config(deploy)["services"])
    assert {name for name, host, _ in ports if host != "127.0.0.1"} == {service}


@pytest.mark.parametrize("variable", ["PUBLISH_GRPC_HOST", "PUBLISH_GRAFANA_HOST"])
def test_plain_docker_compose_refuses_to_publish_a_port(deploy, variable):
    assert plain_compose(deploy, "config").returncode == 0
    (deploy / ".env").write_text(f"{variable}=0.0.0.0\n")
    done = plain_compose(deploy, "config")
    assert done.returncode and f"{variable} is set, so use make up" in done.stderr


def test_compose_cannot_delete_the_data_volume(deploy):
    assert compose_config(deploy)["volumes"]["data"] == {"name": "hotrows_data", "external": True}


@pytest.mark.parametrize("port", [None, 6000])
def test_the_lane_is_published_under_the_number_that_clients_are_told(deploy, port):
    (deploy / ".env").write_text(f"PUBLISH_LANE_PORT={port}\n" if port else "")
    server = compose_config(deploy)["services"]["hotrows"]
    told, lane = server["environment"]["HOTROWS_LANE_PORT"], server["ports"][1]
    assert int(told) == lane["target"] == int(lane["published"]) == (port or 50052)
    assert port or told == image_environment()["HOTROWS_LANE_PORT"]


def test_the_manuals_overrides_are_accepted(deploy):
    page = (ROOT / "docs/deploying.md").read_text()
    plain = compose_config(deploy)
    overrides = re.findall(r"# deploy/compose.override.yaml\n(.*?)```", page, re.DOTALL)
    assert overrides
    for text in overrides:
        (deploy / "compose.override.yaml").write_text(text)
        assert compose_config(deploy, "override") != plain


def test_the_services_find_each_other(deploy):
    services = compose_config(deploy)["services"]
    (job,) = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    port = image_environment()["HOTROWS_METRICS"].split(":")[1]
    assert job["static_configs"] == [{"targets": [f"hotrows:{port}"]}]
    port = services["hotrows"]["ports"][0]["target"]
    assert image_environment()["HOTROWS_LISTEN"] == f"0.0.0.0:{port}"
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"

    grafana = services["grafana"]
    mounts = {mount["target"]: Path(mount["source"]) for mount in grafana["volumes"]}
    (provider,) = read_yaml("grafana/provisioning/dashboards/hotrows.yaml")["providers"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert (mounts[str(home.parent)] / home.name).is_file()


@pytest.mark.parametrize("password", [None, "", "\n", "secret"])
def test_grafana_starts_only_with_a_password(deploy, password):
    *shell, script = compose_config(deploy)["services"]["grafana"]["entrypoint"]
    file = deploy / "password"
    if password is not None:
        file.write_text(password)
    script = script.replace("$$", "$").replace("/run.sh", "echo started")
    done = run("env", f"GF_SECURITY_ADMIN_PASSWORD__FILE={file}", *shell, script)
    assert (done.returncode, done.stdout) == ((0, "started\n") if password == "secret" else (1, ""))


def test_every_image_is_pinned():
    services = read_yaml("compose.yaml")["services"].values()
    images = [service["image"] for service in services if "build" not in service]
    assert len(images) == 2
    assert [name for name in images if not re.search(r":v?\d+\.\d+\.\d+", name)] == []


def test_both_stages_start_from_one_release_of_debian():
    assert [stage[0][1].split()[0] for stage in stages()] == ["${BASE_IMAGE}"] * 2
    assert "\nARG BASE_IMAGE=debian:bookworm-slim\n" in (DEPLOY / "Dockerfile").read_text()


def test_the_dockerfile_needs_no_buildkit():
    """buildah accepts BuildKit's extensions, so a successful build does not prove this."""
    for word, rest in (instruction for stage in stages() for instruction in stage):
        options = re.findall(r"--[\w-]+", re.match(r"(--\S+\s+)*", rest)[0])
        assert word == "HEALTHCHECK" or set(options) <= {"--from", "--chown"}, rest
        assert "<<" not in rest


def test_the_final_stage_has_no_compiler_and_no_root():
    (packages,) = re.findall(r"install -y --no-install-recommends ([^&]*)", " ".join(image("RUN")))
    assert packages.split() == ["libssl3", "python3"]
    assert int(image("USER")[-1].split(":")[0]) > 0


def test_the_servers_user_owns_the_volume():
    (volume,), steps = image("VOLUME"), " ".join(image("RUN"))
    uid, gid, user = re.search(r"useradd --uid (\d+) --gid (\d+) [^&]* (\w+) +&&", steps).groups()
    assert image("USER") == [f"{uid}:{gid}"] and image("WORKDIR") == [volume]
    assert f"install -d -o {user} -g {user} {volume}" in steps


def test_make_up_waits_as_long_as_a_start_may_take():
    (period,) = re.findall(r"--start-period=(\d+)s", image("HEALTHCHECK")[0])
    (wait,) = re.findall(r"--wait-timeout (\d+)", (DEPLOY / "up.sh").read_text())
    assert int(wait) > int(period)


def test_the_build_context_is_what_the_dockerfile_copies():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]
    copied = {
        path
        for stage in stages()
        for word, rest in stage
        if word == "COPY" and "--from" not in rest
        for path in rest.split()[:-1]
        if not path.startswith("--")
    }
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert [path for path in copied if not (ROOT / path).exists()] == []
    assert not any((DEPLOY / name).is_relative_to(ROOT / path) for name in LOCAL for path in copied)


def test_git_ignores_what_the_operator_adds(deploy):
    git, clone = need_tool("git"), deploy.parent
    (clone / ".gitignore").write_text((ROOT / ".gitignore").read_text())
    run(git, "init", cwd=clone)
    added = ["secrets/token", ".env", "compose.override.yaml", "prometheus/alertmanagers.yml"]
    assert run(git, "check-ignore", *added, ".env.example", cwd=deploy).stdout.split() == added
