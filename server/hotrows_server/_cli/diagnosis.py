"""This module implements `hotrows doctor`, which checks the driver, the GPUs and the libraries."""

import ctypes
import importlib
import json
import platform
from collections.abc import Iterator
from typing import Literal, NamedTuple

import typer

import hotrows
import hotrows_server
from hotrows_server import _native
from hotrows_server._cli import common
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDA, CUDNN

_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA release.
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


class Finding(NamedTuple):
    """A `Finding` is the result of one check, with advice on what to do about it."""

    check: str
    status: Literal["ok", "note", "problem"]
    found: str
    advice: str = ""


def _load(file: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(file)
    except OSError:
        return None


def _build(has_driver: bool) -> Finding:
    if built := _native.cuda_build():
        return Finding("build", "ok", f"hotrows {hotrows.__version__} with {built}")
    return Finding(
        "build",
        "problem" if has_driver else "note",
        f"hotrows {hotrows.__version__} without CUDA",
        "To use a GPU, install hotrows again once nvidia-smi lists it, without HOTROWS_CUDA=OFF.",
    )


def _tls() -> Finding:
    if library := _native.tls_library():
        return Finding("TLS", "ok", f"lanes use {library}")
    return Finding(
        "TLS",
        "note",
        "built without OpenSSL, so a server with TLS has no lanes, and its clients use gRPC",
        "For faster calls with TLS, install the headers of OpenSSL 3 (on Ubuntu or Debian: sudo "
        "apt install libssl-dev), and install hotrows again with HOTROWS_OPENSSL=ON.",
    )


def _driver(driver: ctypes.CDLL | None, needed: int) -> Finding:
    suitable = f"driver {_OLDEST_DRIVER.get(needed, 580)} or later"
    if driver is None:
        return Finding(
            "driver",
            "note",
            "no NVIDIA driver (libcuda.so.1), so tables will live on the CPU",
            f"For a GPU, install {suitable}. In a container, pass the GPU through with the NVIDIA "
            "Container Toolkit.",
        )
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    found = f"supports CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if version.value // 1000 >= needed:
        return Finding("driver", "ok", found)
    advice = f"Install {suitable}, or build with an older nvcc."
    return Finding("driver", "problem", f"{found}, but hotrows needs {needed}", advice)


def _gpus(driver: ctypes.CDLL | None) -> Iterator[Finding]:
    count = ctypes.c_int()
    if driver is None:
        advice = "Install the driver first."
        yield Finding("gpu", "note", "none can be seen without a driver", advice)
    elif (code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count:
        advice = "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
        yield Finding("gpu", "problem", f"the driver sees none (CUDA error {code})", advice)
    else:
        for ordinal in range(count.value):
            name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
            driver.cuDeviceGetName(name, len(name), ordinal)
            driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_MAJOR, ordinal)
            driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, ordinal)
            about = f"{name.value.decode(errors='replace')}, sm_{major.value}{minor.value}"
            yield _try_device("gpu", f"cuda:{ordinal}", about)


def _try_device(check: str, device: str, about: str) -> Finding:
    name = f"{device} ({about})"
    try:
        with hotrows_server.open(device=device) as db:
            table = db.create_table("doctor", dim=2, num_rows=2, optimizer=hotrows.SGD(lr=1))
            table.update([1, 1], [[1, 2], [3, 4]])
            right = table[1].tolist() == [-4, -6]
            free = db._status().memory_free_bytes / 2**30
    except hotrows.Error as error:
        return Finding(check, "problem", f"{name} does not work", f"Cause: {error}.")
    if not right:
        return Finding(check, "problem", f"{name} gave a wrong row", "Reinstall hotrows.")
    return Finding(check, "ok", f"{name} ran an update and a lookup; {free:.1f} GiB free")


def _libraries() -> Iterator[Finding]:
    try:
        yield Finding("CuPy", "ok", importlib.import_module("cupy").__version__)
    except ImportError:
        advice = f"Only for GPU arrays in your own process: install the cuda{CUDA} extra."
        yield Finding("CuPy", "note", "not installed, or does not import", advice)
    for library in (CUBLASLT, CUDNN):
        files = library.files()
        if loaded := next((file for file in files if _load(file)), None):
            yield Finding(library.name, "ok", loaded)
        else:
            found = f"{files[0]} does not load" if files else library.why_absent()
            advice = f"Tables do not need it. Without it, {library.without} on a GPU."
            yield Finding(library.name, "note", found, advice)


def _wsl(has_driver: bool) -> Iterator[Finding]:
    if "microsoft" not in platform.release().lower():
        return
    if not has_driver:
        advice = "Install NVIDIA's driver on Windows, and never a Linux driver inside WSL2."
        yield Finding("WSL2", "note", "it takes the GPU's driver from Windows", advice)
        return
    yield Finding(
        "WSL2",
        "note",
        "it limits pinned memory, and Windows keeps back some of the GPU's free memory",
        "Tables with placement='host' are pinned, so expect OutOfMemory before the host is full. "
        "The same goes for the card: set --memory to leave Windows a margin.",
    )


def diagnose() -> list[Finding]:
    driver = _load("libcuda.so.1")
    return [
        _build(driver is not None),
        _driver(driver, CUDA),
        *_wsl(driver is not None),
        *_gpus(driver),
        _try_device("cpu", "cpu", "the fallback"),
        _tls(),
        *_libraries(),
    ]


_STYLES = {"ok": "green", "note": "yellow", "problem": "red"}


def doctor(as_json: common.Json = False) -> None:
    """Check the driver, the GPU and the libraries, and say what to do about each.

    Exits with 1 if there is a problem. Having no GPU at all is not one.
    """
    findings = diagnose()
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        console = common.console()
        for finding in findings:
            console.print(f"{finding.status:8}", style=_STYLES[finding.status], end="")
            console.print(f"{finding.check:10}{finding.found}", soft_wrap=True)
            if finding.advice:
                console.print(f"{'':18}{finding.advice}", style="dim", soft_wrap=True)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)
