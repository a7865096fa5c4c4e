"""This module installs hotrows into the Makefile's virtual environment.

Usage: python -m build_support.install [EXTRA]

Without an argument, it builds hotrows for this machine, unless the last build is still current.
With an argument, it installs the packages of that extra.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
from pathlib import Path

from build_support import cuda_compiler, machine

_PROJECT = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
_PIP_INSTALL = sys.executable, "-m", "pip", "install"
_BUILD = Path("build/dev")
_LOG = Path("build/install.log")
_STAMP = Path(sys.prefix, "build.json")
# CMake caches these variables on its first run, so changing any of them needs a new build folder.
_VARIABLES = (
    "CXX",
    "CXXFLAGS",
    "CUDAHOSTCXX",
    "CMAKE_ARGS",
    "HOTROWS_CUDA_ARCHITECTURES",
    "HOTROWS_OPENSSL",
)


def _say(text: str) -> None:
    print(text, flush=True)


def _install_packages(requirements: list[str]) -> None:
    # --no-compile saves time: Python compiles modules on import, and few of them are ever imported.
    command = shlex.split(os.environ.get("PIP_INSTALL", "")) or [*_PIP_INSTALL, "--no-compile"]
    if subprocess.run([*command, "--quiet", *requirements]).returncode:
        sys.exit("The packages could not be installed. The cause is above.")


def _choose_gpus() -> tuple[machine.Gpus | None, str | None]:
    """Return the GPUs to build for, and the reason if the CUDA backend is to be left out."""
    if machine.cuda_setting() == "OFF":
        return None, "HOTROWS_CUDA is OFF"
    try:
        return machine.find_gpus(), None
    except machine.NoUsableGpu as reason:
        return None, None if machine.cuda_setting() == "ON" else str(reason)


def _require_build_tools() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        sys.exit(
            f"There is no C++ compiler ({compiler}). On Ubuntu or Debian: sudo apt install g++"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        sys.exit(f"Python's headers are missing. On Ubuntu or Debian: sudo apt install {package}")


def _provide_nvcc(gpus: machine.Gpus | None) -> str:
    found = machine.find_nvcc()
    if found and os.environ.get("CUDACXX"):  # A compiler that the user chose is never replaced.
        return cuda_compiler.checked(found, gpus)
    problem = machine.why_unsuitable(found, gpus) if found else "there is no nvcc on PATH"
    if found and not problem:
        return found
    cuda = cuda_compiler.release_for(gpus)
    folder = Path(sys.prefix, f"cuda{cuda}")
    _say(f"Setting up the CUDA {cuda} compiler in {folder}, because {problem}.")
    try:
        nvcc = cuda_compiler.install(cuda, folder)
    except Exception as error:  # pip and py-rattler raise many types, mostly for network errors.
        sys.exit(cuda_compiler.what_to_install(str(error), gpus))
    return cuda_compiler.checked(nvcc, gpus)


def _compile(variables: dict[str, str]) -> None:
    """Build with pip, and show the compiler's progress and warnings but not pip's own output."""
    # An isolated build gets its tools in a new folder each time, and would recompile everything.
    command = [*_PIP_INSTALL, "--verbose", "--no-build-isolation", "--no-deps", "--editable", "."]
    command.append(f"--config-settings=build-dir={_BUILD}")
    began = time.monotonic()
    _LOG.parent.mkdir(exist_ok=True)
    with (
        _LOG.open("w", encoding="utf-8") as log,
        subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as pip,
    ):
        for line in pip.stdout or ():
            log.write(line)
            if step := re.match(r" *(\[\d+/\d+\]) (?:Building|Linking) .* (\S+)$", line):
                file = step[2].rpartition(".dir/")[2].removesuffix(".o")
                _say(f"  {step[1]:>7} {time.monotonic() - began:4.0f} s  {file}")
            elif "warning: " in line:
                _say(line.rstrip())
    if pip.returncode:
        lines = _LOG.read_text(encoding="utf-8").splitlines()
        errors = [line for line in lines if re.search(r"\berror\b|\bld: ", line, re.IGNORECASE)]
        sys.exit("\n".join([*errors[:20], f"The build failed. Its whole output is in {_LOG}."]))


def _sources_changed() -> bool:
    sources = [Path("pyproject.toml"), Path("CMakeLists.txt"), *Path("native").rglob("*")]
    return max(source.stat().st_mtime for source in sources) > _STAMP.stat().st_mtime


def install_hotrows() -> None:
    gpus, why_cpu = _choose_gpus()
    if why_cpu:
        _say(f"hotrows is built for the CPU alone, because {why_cpu}.")
    toolchain = None if why_cpu else [repr(gpus), machine.find_nvcc()]
    settings = json.dumps([sys.prefix, toolchain, *map(os.environ.get, _VARIABLES)])
    if not _STAMP.exists() or _STAMP.read_text(encoding="utf-8") != settings:
        shutil.rmtree(_BUILD, ignore_errors=True)
    elif not _sources_changed():
        return

    began = time.time()
    _require_build_tools()
    variables = {"HOTROWS_CUDA": "OFF"}
    if not why_cpu:
        variables = machine.build_variables(_provide_nvcc(gpus), gpus)
    _say("Installing the packages that hotrows needs.")
    build_tools = [*_PROJECT["build-system"]["requires"], "cmake>=3.26", "ninja"]
    _install_packages([*build_tools, *_PROJECT["project"]["dependencies"]])
    _say("Compiling hotrows." if why_cpu else f"Compiling hotrows with {variables['CUDACXX']}.")
    # Record the settings first, so that a failed build keeps its object files. The zero timestamp
    # marks the build as out of date until it succeeds.
    _STAMP.write_text(settings, encoding="utf-8")
    os.utime(_STAMP, (0, 0))
    _compile(variables)
    os.utime(_STAMP, (began, began))


def install_extra(name: str) -> None:
    extras = _PROJECT["project"]["optional-dependencies"]
    requirements = list(extras[name])
    if name == "test" and (gpus := _choose_gpus()[0]):
        requirements += extras[f"cuda{gpus.cuda}"]
    stamp = Path(sys.prefix, f"{name}.json")
    if not stamp.exists() or json.loads(stamp.read_text(encoding="utf-8")) != requirements:
        _say(f"Installing the packages of the {name} extra.")
        _install_packages(requirements)
        stamp.write_text(json.dumps(requirements), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        install_extra(sys.argv[1])
    else:
        install_hotrows()
