"""This script builds the image and runs it as the compose file does, on the CPU backend.

It uses Docker if a Docker daemon is running. Otherwise it uses buildah, which needs root.
"""

import argparse
import contextlib
import json
import os
import platform
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

DEPLOY = Path(__file__).parent
NAME = f"hotrows-check-{os.getpid()}"
QUICK_BUILD = {
    "HOTROWS_CUDA_ARCHITECTURES": "86",
    "EXTRAS": "plot",
    "CMAKE_ARGS": "-DHOTROWS_QUICK_BUILD=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON",
}

# These programs run in the container, with the server's environment.
FILL = """
import os, hotrows
with hotrows.connect(os.environ["HOTROWS_LISTEN"]) as db:
    db.create_table("check", dim=2, num_rows=4).put([1], [[3, 4]])
"""
LOOK_UP = """
import os, pathlib, hotrows
token = pathlib.Path(os.environ["HOTROWS_READ_TOKEN_FILE"]).read_text()
with hotrows.connect(os.environ["HOTROWS_LISTEN"], token=token) as db:
    print(db.table("check")[[1, 0]].tolist())
try:
    hotrows.connect(os.environ["HOTROWS_LISTEN"], token="").tables()
except hotrows.Denied:
    print("denied")
"""
DESCRIBE = """
import ctypes, os
from hotrows_server._native import cuda_build, tls_library
ctypes.CDLL("libcuda.so.1")
print(os.getuid(), cuda_build(), tls_library() or "no TLS library", sep="\\n")
"""


def run(*command: str | Path, **options: Any) -> None:
    subprocess.run(command, check=True, **options)


def output_of(*command: str | Path, **options: Any) -> str:
    return str(subprocess.check_output(command, text=True, **options)).strip()


def succeeds(*command: str) -> bool:
    found = shutil.which(command[0]) is not None
    return found and subprocess.run(command, capture_output=True).returncode == 0


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"error: {failure}")


class Engine(Protocol):
    """An `Engine` is a container tool that can build the image and run it."""

    def build(self, options: list[str]) -> dict[str, Any]:
        """Build the image, and return its configuration."""

    def start(self, options: list[str], command: Sequence[str]) -> "subprocess.Popen[bytes]":
        """Start a new container that has the volume, on the host's network."""

    def command_in_container(self) -> list[str]:
        """Return the command prefix that runs a program inside the server's container."""

    def stop(self) -> None:
        """Send the server SIGTERM."""

    def clean_up(self) -> None: ...


class Docker:
    """`Docker` is the `Engine` that uses a running Docker daemon."""

    def build(self, options: list[str]) -> dict[str, Any]:
        run("docker", "build", *options)
        return dict(json.loads(output_of("docker", "image", "inspect", NAME))[0]["Config"])

    def start(self, options: list[str], command: Sequence[str]) -> "subprocess.Popen[bytes]":
        container = f"--name={NAME}", "--rm", "--network=host", f"--volume={NAME}:/data"
        limits = "--init", "--read-only", "--tmpfs=/tmp", "--cap-drop=ALL"
        program = f"--entrypoint={command[0]}", NAME, *command[1:]
        return subprocess.Popen(["docker", "run", *container, *limits, *options, *program])

    def command_in_container(self) -> list[str]:
        return ["docker", "exec", NAME]

    def stop(self) -> None:
        succeeds("docker", "kill", "--signal=TERM", NAME)

    def clean_up(self) -> None:
        for kind in ("container", "volume", "image"):
            succeeds("docker", kind, "rm", "--force", NAME)


class Buildah:
    """`Buildah` is the `Engine` that needs no daemon, overlay file system or registry.

    It keeps all its state in one folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/images"]
        self._buildah.append(f"--runroot={folder}/state")
        self._run: list[str] = []

    def _make_base(self) -> str:
        require(shutil.which("debootstrap"), "install debootstrap, or give --base-image")
        container = output_of(*self._buildah, "from", "scratch")
        root = Path(output_of(*self._buildah, "mount", container))
        print("Making a Debian base image with debootstrap.", flush=True)
        run("debootstrap", "--variant=minbase", "bookworm", root, stdout=subprocess.DEVNULL)
        # The base image trusts this host's certificate authorities, which a package mirror may
        # require.
        trusted = "/etc/host-authorities.pem"
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{root}{trusted}")
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        variables = f"SSL_CERT_FILE={trusted}", f"PIP_CERT={trusted}", f"PATH={path}"
        run(*self._buildah, "config", *(f"--env={each}" for each in variables), container)
        output_of(*self._buildah, "commit", "--quiet", "--rm", "--format=docker", container, "base")
        return "localhost/base"

    def build(self, options: list[str]) -> dict[str, Any]:
        if not any(option.startswith("--build-arg=BASE_IMAGE=") for option in options):
            options = [f"--build-arg=BASE_IMAGE={self._make_base()}", *options]
        # The OCI format has no health check.
        run(*self._buildah, "build", "--isolation=chroot", "--format=docker", *options)
        described = output_of(*self._buildah, "inspect", "--type=image", NAME)
        return dict(json.loads(described)["Docker"]["config"])

    def start(self, options: list[str], command: Sequence[str]) -> "subprocess.Popen[bytes]":
        output_of(*self._buildah, "rm", "--all")
        container = output_of(*self._buildah, "from", "--pull=never", NAME)
        if not (volume := self._folder / "volume").exists():
            # Imitate Docker, which initialises a new volume from the image's folder and its owner.
            run("cp", "-a", f"{output_of(*self._buildah, 'mount', container)}/data", volume)
        self._run = [*self._buildah, "run", "--isolation=chroot", f"--volume={volume}:/data"]
        self._run += [*options, container, "--"]
        # buildah turns a signal into SIGKILL, so `stop` needs the id of the server's own process.
        noting_id = "sh", "-c", 'echo $$ >/tmp/server.pid && exec "$@"', "sh"
        return subprocess.Popen([*self._run, *noting_id, *command], stdin=subprocess.DEVNULL)

    def command_in_container(self) -> list[str]:
        return self._run

    def stop(self) -> None:
        succeeds(*self._run, "sh", "-c", "kill $(cat /tmp/server.pid)")

    def clean_up(self) -> None:
        """Do nothing, because all the state is in the folder, which the caller removes."""


def choose_engine(folder: Path) -> Engine:
    if succeeds("docker", "info"):
        return Docker()
    require(shutil.which("buildah"), "there is no running Docker engine and no buildah")
    require(os.geteuid() == 0, "no Docker engine is running, and buildah needs root here")
    return Buildah(folder)


def compose_service(folder: Path) -> dict[str, Any]:
    """Return the server's part of the compose file, without the operator's own settings."""
    plugin = succeeds("docker", "compose", "version")
    require(plugin or shutil.which("docker-compose"), "install Docker Compose, to read its file")
    names = "compose.yaml", "compose.cpu.yaml"
    files = [f"--file={shutil.copy(DEPLOY / name, folder)}" for name in names]
    compose = ["docker", "compose"] if plugin else ["docker-compose"]
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    config = output_of(*compose, *files, "config", "--format=json", env=environment)
    return dict(json.loads(config)["services"]["hotrows"])


def free_ports(count: int) -> list[int]:
    """Return distinct free ports. Each stays bound until all have been found."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def container_options(service: dict[str, Any], folder: Path) -> list[str]:
    # The container shares the host's network, where a deployed server may have the usual ports.
    grpc_port, metrics_port = free_ports(2)
    variables = service["environment"] | {
        "HOTROWS_LISTEN": f"127.0.0.1:{grpc_port}",
        "HOTROWS_METRICS": f"127.0.0.1:{metrics_port}",
        "HOTROWS_LANE_PORT": "0",
    }
    options = [f"--env={name}={value}" for name, value in variables.items()]
    for secret in service["secrets"]:
        file = folder / secret["source"]
        file.write_text(secrets.token_hex(32))
        file.chmod(0o444)
        options.append(f"--volume={file}:{secret['target']}:ro")
    # Simulate the driver that GKE would mount here with one of the image's own libraries.
    (driver := folder / "driver").mkdir()
    driver.chmod(0o755)
    (driver / "libcuda.so.1").symlink_to(f"/lib/{platform.machine()}-linux-gnu/libz.so.1")
    return [*options, f"--volume={driver}:/usr/local/nvidia/lib64:ro"]


@contextlib.contextmanager
def healthy_server(
    engine: Engine, options: list[str], command: Sequence[str], health_check: Sequence[str]
) -> Iterator[None]:
    server = engine.start(options, command)
    try:
        deadline = time.monotonic() + 120
        while not succeeds(*engine.command_in_container(), *health_check):
            require(server.poll() is None, "the server exited")
            require(time.monotonic() < deadline, "the health check did not pass in two minutes")
            time.sleep(0.5)
        print("ok: the health check passes", flush=True)
        yield
    finally:
        if server.poll() is None:
            engine.stop()
        status = server.wait(120)
    require(status == 0, f"the server stopped with status {status}")


def check(engine: Engine, build_arguments: dict[str, str], folder: Path) -> None:
    service = compose_service(folder)
    arguments = [f"--build-arg={name}={value}" for name, value in build_arguments.items()]
    image = engine.build(
        [*arguments, f"--tag={NAME}", f"--file={DEPLOY / 'Dockerfile'}", str(DEPLOY.parent)]
    )
    options = container_options(service, folder)
    command, health_check = image["Entrypoint"] + service["command"], image["Healthcheck"]["Test"]

    def python(program: str) -> str:
        return output_of(*engine.command_in_container(), "python", "-c", program)

    def look_up(success: str) -> None:
        found = python(LOOK_UP).splitlines()
        require(found == ["[[3.0, 4.0], [0.0, 0.0]]", "denied"], f"the lookup printed {found}")
        print(f"ok: {success}", flush=True)

    with healthy_server(engine, options, command, health_check[1:]):
        user, build, tls = python(DESCRIBE).splitlines()
        require(user == image["User"].split(":")[0] != "0", f"it runs as user {user}")
        require(build.startswith("CUDA 12") and "sm_86" in build, f"it was built with {build}")
        print(f"ok: it runs as user {user}, was built with {build}, and finds GKE's driver")
        require(tls.startswith("OpenSSL 3"), f"its lanes have {tls}")
        print(f"ok: its lanes have {tls}")
        python(FILL)
        look_up("a lookup succeeds with a token, and is denied without one")
    with healthy_server(engine, options, command, health_check[1:]):
        look_up("a new container finds the table on the volume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="build for sm_86 alone, with unoptimised kernels and without cuBLASLt and cuDNN",
    )
    parser.add_argument("--base-image", help="build on this image")
    options = parser.parse_args()
    build_arguments = dict(QUICK_BUILD) if options.quick else {}
    if options.base_image:
        build_arguments["BASE_IMAGE"] = options.base_image
    # /tmp is often kept in memory, and buildah's copies of the image take about 20 GB.
    with tempfile.TemporaryDirectory(prefix=NAME, dir="/var/tmp") as folder:
        engine = choose_engine(Path(folder))
        try:
            check(engine, build_arguments, Path(folder))
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: {error.cmd[0]} failed with status {error.returncode}; see above")
        finally:
            engine.clean_up()
    print("The image works.")


if __name__ == "__main__":
    main()
