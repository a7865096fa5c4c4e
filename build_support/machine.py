"""This module detects the machine's GPUs, NVIDIA driver and CUDA compiler."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

OLDEST_ARCHITECTURE = 80
OLDEST_DRIVER = {12: 525, 13: 580}  # The minimum driver version for each major CUDA release.

# WSL2 and GKE keep the driver's programs in these folders, which PATH often lacks.
_DRIVER_FOLDERS = "/usr/lib/wsl/lib", "/usr/local/nvidia/bin"


class NoUsableGpu(Exception):
    """`NoUsableGpu` means that the machine has no GPU that hotrows can run on.

    The message gives the reason, as a clause that can follow "because".
    """


@dataclass(frozen=True)
class Gpus:
    """`Gpus` holds the driver's major version and the usable GPUs' architectures (86 for sm_86)."""

    driver: int
    architectures: tuple[int, ...]

    @property
    def cuda(self) -> int:
        """The newest major CUDA release that the driver supports."""
        return max(cuda for cuda, oldest in OLDEST_DRIVER.items() if self.driver >= oldest)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def cuda_setting() -> str:
    """Return HOTROWS_CUDA as AUTO, ON or OFF. Like CMake, this accepts their usual synonyms."""
    setting = (os.environ.get("HOTROWS_CUDA") or "AUTO").upper()
    if setting in ("OFF", "0", "NO", "N", "FALSE"):
        return "OFF"
    return "AUTO" if setting == "AUTO" else "ON"


def find_gpus() -> Gpus:
    """Return the GPUs that hotrows can run on, or raise NoUsableGpu."""
    path = os.pathsep.join([os.environ.get("PATH", ""), *_DRIVER_FOLDERS])
    if (program := shutil.which("nvidia-smi", path=path)) is None:
        raise NoUsableGpu("this machine has no NVIDIA driver (nvidia-smi was not found)")
    output = _run(
        program, "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"
    ).stdout
    cards = re.findall(r"(?m)^(.+), (\d+)\.(\d), (\d+)", output)
    if not cards:
        raise NoUsableGpu(
            f"nvidia-smi lists no GPU with driver {OLDEST_DRIVER[12]} or later; it says: "
            + " ".join(output.split())
        )
    found = {int(major + minor): name for name, major, minor, _ in cards}
    if (newest := max(found)) < OLDEST_ARCHITECTURE:
        raise NoUsableGpu(
            f"the {found[newest]} is sm_{newest}, and the kernels need sm_{OLDEST_ARCHITECTURE} "
            "or later"
        )
    if (driver := int(cards[0][3])) < OLDEST_DRIVER[12]:
        raise NoUsableGpu(
            f"NVIDIA's driver is version {driver}; for the GPU, install version "
            f"{OLDEST_DRIVER[13]} or later"
        )
    return Gpus(driver, tuple(sorted(each for each in found if each >= OLDEST_ARCHITECTURE)))


def find_nvcc() -> str | None:
    return os.environ.get("CUDACXX") or shutil.which("nvcc")


def why_unsuitable(nvcc: str, gpus: Gpus | None) -> str | None:
    """Return why this compiler cannot build hotrows for these GPUs, or None if it can."""
    if shutil.which(nvcc) is None:
        return f"{nvcc} does not exist"
    release = re.search(r"release (\d+)\.", _run(nvcc, "--version").stdout)
    if not release or (cuda := int(release[1])) < min(OLDEST_DRIVER):
        return f"{nvcc} is not from CUDA {min(OLDEST_DRIVER)} or later"
    if gpus and cuda > gpus.cuda:
        return f"{nvcc} is from CUDA {cuda}, which driver {gpus.driver} cannot run"
    # Compile a test program, because each CUDA release rejects C++ compilers and C libraries that
    # are newer than itself.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text("#include <cmath>\n__global__ void probe() {}\n")
        host = ["-ccbin", os.environ["CUDAHOSTCXX"]] if os.environ.get("CUDAHOSTCXX") else []
        targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures_for(gpus)]
        done = _run(nvcc, *host, *targets, "-std=c++20", "-c", str(source), "-o", f"{source}.o")
    if done.returncode:
        cause = re.search(r".*(error|fatal).*", done.stdout)
        return f"{nvcc} cannot compile on this machine: {cause[0] if cause else done.stdout}"
    return None


def architectures_for(gpus: Gpus | None) -> list[int]:
    """Return the GPU architectures to compile for.

    HOTROWS_CUDA_ARCHITECTURES takes precedence over the machine's GPUs. With neither, the default
    is 86, the architecture of the RTX 3060.
    """
    setting = os.environ.get("HOTROWS_CUDA_ARCHITECTURES", "")
    if re.search(r"[.,_ ]", setting):
        sys.exit(f"HOTROWS_CUDA_ARCHITECTURES must be like 86 or 86;90, not {setting!r}.")
    asked = re.findall(r"\d+", setting)
    return list(map(int, asked or (gpus.architectures if gpus else [86])))


def build_variables(nvcc: str, gpus: Gpus | None) -> dict[str, str]:
    """Return the environment that makes CMake build for these GPUs alone, which is quicker."""
    architectures = os.environ.get("HOTROWS_CUDA_ARCHITECTURES") or ";".join(
        map(str, architectures_for(gpus))
    )
    return {"HOTROWS_CUDA": "ON", "CUDACXX": nvcc, "HOTROWS_CUDA_ARCHITECTURES": architectures}
