"""This module reads the files in deploy/ as Docker, Prometheus and Grafana would."""

import functools
import json
import os
import shlex
import shutil
import subprocess

import yaml

from support import ROOT, need_tool

DEPLOY = ROOT / "deploy"
# These are the files that an operator adds to a checkout.
LOCAL = ("secrets", ".env", "compose.override.yaml", "alertmanagers*.yml")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def sign_own_certificate(cert, key):
    """Write a self-signed certificate for 127.0.0.1, usable by a server, a client and a CA."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(need_tool("openssl"), *request.split(), "-out", cert, "-keyout", key, check=True)


def fresh_clone(folder):
    """Copy deploy/ and the Makefile into a folder, and return its deploy/."""
    shutil.copy(ROOT / "Makefile", folder)
    return shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(*LOCAL))


@functools.cache
def compose_command():
    if shutil.which("docker") and run("docker", "compose", "version").returncode == 0:
        return [shutil.which("docker"), "compose"]
    return [need_tool("docker-compose")]


def plain_compose(deploy, *arguments, **variables):
    # Do not inherit the environment, whose variables would override the defaults.
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return run(*compose_command(), *arguments, cwd=deploy, env=env | variables)


def compose_config(deploy, *overrides):
    files = ":".join(["compose.yaml", *(f"compose.{name}.yaml" for name in overrides)])
    variables = {"COMPOSE_FILE": files, "REFUSAL": ""}
    done = plain_compose(deploy, "config", "--format", "json", **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def stages():
    """Return the Dockerfile's stages, each as a list of (instruction, arguments)."""
    found = []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            word, rest = line.split(maxsplit=1)
            if word == "FROM":
                found.append([])
            if found:  # Only an ARG comes before the first stage.
                found[-1].append((word, rest))
    return found


def image(instruction):
    return [rest for word, rest in stages()[-1] if word == instruction]


def image_environment():
    return dict(pair.split("=", 1) for rest in image("ENV") for pair in shlex.split(rest))


def dashboard():
    return json.loads((DEPLOY / "grafana/dashboards/hotrows.json").read_text())


def panel_queries():
    panels = dashboard()["panels"]
    return [(p["title"], target["expr"]) for p in panels for target in p.get("targets", [])]


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def alerts():
    groups = read_yaml("prometheus/alerts.yml")["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}
