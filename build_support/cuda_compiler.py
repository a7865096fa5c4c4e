"""This module installs a CUDA compiler into a folder.

Usage: python -m build_support.cuda_compiler RELEASE FOLDER
"""

import asyncio
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from build_support.machine import OLDEST_DRIVER, Gpus, why_unsuitable

# These are the pip requirements for each major CUDA release. NVIDIA publishes the CUDA 13 compiler
# on PyPI, but not the CUDA 12 compiler, which py-rattler fetches from conda-forge. A driver runs
# machine code from any minor version of its major release, so we use recent minor versions, which
# accept recent C++ compilers.
REQUIREMENTS = {12: "py-rattler==0.30.0", 13: "cuda-toolkit[nvcc,cudart,cccl]==13.5.1"}
_CONDA_PACKAGES = "cuda-version=12.9", "cuda-nvcc-impl", "cuda-cudart-static", "cuda-cuobjdump"


async def _install_from_conda_forge(folder: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], _CONDA_PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, folder, show_progress=False)


def unpack(cuda: int, folder: Path) -> str:
    """Return the path of nvcc, after downloading it into `folder` in the case of CUDA 12.

    `REQUIREMENTS[cuda]` must already be installed.
    """
    if cuda == 13:
        package = importlib.metadata.distribution("nvidia-cuda-nvcc")
        return str(package.locate_file("nvidia/cu13/bin/nvcc"))
    asyncio.run(_install_from_conda_forge(folder))
    return str(folder / "bin/nvcc")


def install(cuda: int, folder: Path) -> str:
    """Install `REQUIREMENTS[cuda]` and the compiler into `folder`, and return the path of nvcc."""
    # The packages get a folder of their own. In the environment's site-packages, installing torch
    # or CuPy would replace the compiler's headers with those of another minor version.
    packages = folder / "python"
    requirement, stamp = REQUIREMENTS[cuda], packages / "requirement.txt"
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != requirement:
        shutil.rmtree(packages, ignore_errors=True)
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"
        if subprocess.run([*pip, "--target", packages, requirement]).returncode:
            raise RuntimeError(f"pip could not install {requirement}")
        stamp.write_text(requirement, encoding="utf-8")
    sys.path.insert(0, str(packages))
    return unpack(cuda, folder)


def release_for(gpus: Gpus | None) -> int:
    """Return the newest CUDA release that the driver supports, or the newest of all with no GPU."""
    return gpus.cuda if gpus else max(OLDEST_DRIVER)


def what_to_install(problem: str, gpus: Gpus | None) -> str:
    """Return the message for a machine on which no CUDA compiler could be made to work."""
    cuda = release_for(gpus)
    ways = [
        f"Install a CUDA {cuda} toolkit that suits this system's C++ compiler, and put its nvcc on "
        "PATH or name it in CUDACXX."
    ]
    if cuda == 12:
        ways[0] += " On Ubuntu or Debian: sudo apt install nvidia-cuda-toolkit"
        ways.append(f"Update NVIDIA's driver to {OLDEST_DRIVER[13]} or later, and build again.")
    ways.append("Set HOTROWS_CUDA=OFF to build for the CPU alone.")
    listed = "".join(f"\n  - {way}" for way in ways)
    return f"There is no working CUDA compiler: {problem}\nDo one of these:{listed}"


def checked(nvcc: str, gpus: Gpus | None) -> str:
    if problem := why_unsuitable(nvcc, gpus):
        sys.exit(what_to_install(problem, gpus))
    return nvcc


if __name__ == "__main__":
    print(install(int(sys.argv[1]), Path(sys.argv[2]).absolute()))
