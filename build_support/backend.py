"""This module is the build backend that pip calls.

It wraps scikit-build-core, and fetches a CUDA compiler if the machine has a GPU but no suitable
compiler.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (the hooks that need no change)

from build_support import cuda_compiler, machine


def _gpus_without_compiler() -> machine.Gpus | None:
    if machine.cuda_setting() == "OFF":
        return None
    try:
        gpus = machine.find_gpus()
    except machine.NoUsableGpu:
        return None
    if chosen := os.environ.get("CUDACXX"):
        # Fail now if the compiler does not work. CMake would ignore it and build for the CPU only.
        cuda_compiler.checked(chosen, gpus)
        return None
    nvcc = machine.find_nvcc()
    return None if nvcc and not machine.why_unsuitable(nvcc, gpus) else gpus


def _with_requirement(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def requirements(*args: Any, **kwargs: Any) -> list[str]:
        gpus = _gpus_without_compiler()
        return hook(*args, **kwargs) + ([cuda_compiler.REQUIREMENTS[gpus.cuda]] if gpus else [])

    return requirements


def _with_compiler(hook: Callable[..., str]) -> Callable[..., str]:
    def build_with_compiler(*args: Any, **kwargs: Any) -> str:
        with tempfile.TemporaryDirectory() as folder:
            if gpus := _gpus_without_compiler():
                try:
                    nvcc = cuda_compiler.unpack(gpus.cuda, Path(folder))
                # Typical causes are --no-build-isolation and a lack of network access.
                except Exception as error:
                    sys.exit(cuda_compiler.what_to_install(str(error), gpus))
                os.environ.update(machine.build_variables(cuda_compiler.checked(nvcc, gpus), gpus))
            return hook(*args, **kwargs)

    return build_with_compiler


get_requires_for_build_wheel = _with_requirement(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _with_requirement(build.get_requires_for_build_editable)
build_wheel = _with_compiler(build.build_wheel)
build_editable = _with_compiler(build.build_editable)
