"""This module writes the benchmarks' tables into RESULTS.md.

The file has one section for each benchmark and kind of device. A run replaces only its own
sections, so the file can hold results from several machines.
"""

import argparse
import contextlib
import importlib.metadata
import os
import re
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import hotrows_server

DEFAULT_PATH = Path(__file__).with_name("RESULTS.md")
PREAMBLE = """# Benchmark results

The benchmarks write this file, and [README.md](README.md) explains how to run them and read it.
Each section states its own hardware, so compare figures only within a row.
"""
_PACKAGES = "torch", "grpcio", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"


class Machine(NamedTuple):
    """A `Machine` is the device that a benchmark runs on, with a description for its section."""

    device: str  # "cpu", or a GPU such as "cuda:0".
    hardware: str
    software: str

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


def describe_machine(device: str) -> Machine:
    """Open the device, which may be "auto", and describe it and its host."""
    with hotrows_server.open(device=device) as db:
        status = db._status()
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    hardware = f"{status.device_name}, {len(os.sched_getaffinity(0))} cores"
    return Machine(status.device, hardware, ", ".join(versions))


def writable_path(text: str) -> Path:
    """Parse an output path, and reject a bad one before the benchmarks have spent their time."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return path


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=writable_path,
        default=DEFAULT_PATH,
        help="the results file to update (default: benchmarks/RESULTS.md)",
    )


def summary_of(module: ModuleType) -> str:
    """Return the first sentence of a benchmark's docstring, which introduces its section."""
    return (module.__doc__ or "").partition("\n")[0]


def write_section(path: Path, name: str, machine: Machine, command: str, body: str) -> None:
    """Replace the section of this benchmark and kind of device, or append it if there is none."""
    heading = f"## {name} ({machine.kind})\n"
    section = (
        f"{heading}\n- Hardware: {machine.hardware}\n- Software: {machine.software}\n"
        f"- Command: `{command}`\n\n{body}\n"
    )
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    parts = re.split(r"^(?=## )", text or PREAMBLE, flags=re.MULTILINE)
    parts = [section if part.startswith(heading) else part for part in parts if part]
    if section not in parts:
        parts.append(section)
    path.write_text("\n\n".join(part.rstrip("\n") for part in parts) + "\n", encoding="utf-8")
