"""This module implements --memory, which caps the process's total use of its device's memory."""

import contextlib
import logging
import os
import re
from typing import Any

import pynvml

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server._native import HEADROOM_BYTES, Engine

_log = logging.getLogger("hotrows")

_MIB = 1 << 20
_LARGEST_CONTEXT = 1 << 30


def _processes(gpu: Any) -> dict[int, int | None]:
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    return {process.pid: process.usedGpuMemory for process in running}


class MemoryCap:
    """A `MemoryCap` parses the --memory option and applies it to an engine.

    Create it before the engine is opened. It notes which processes already use a GPU, so that it
    can later recognise this process in NVML's list.
    """

    def __init__(self, text: str) -> None:
        match = re.fullmatch(
            r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:(%)|([kmgt])(i?b|i)?|b)", text.strip().lower()
        )
        if not match or (match[2] and float(match[1]) > 100):
            raise InvalidRequest(
                f"--memory must be a size with its unit, like 8GiB, 500MB or 75%, not {brief(text)}"
            )
        self._text, self._amount, self._percent = text, float(match[1]), bool(match[2])
        if match[3]:  # A unit without "B", such as G, is a power of 1024, as in Docker.
            self._amount *= (1000 if match[4] == "b" else 1024) ** ("kmgt".index(match[3]) + 1)
        self._others: set[int] = set()
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                self._others |= set(_processes(pynvml.nvmlDeviceGetHandleByIndex(index)))

    def _context_bytes(self, engine: Engine) -> int:
        """Return the GPU memory that the newly opened engine uses. CUDA cannot report this."""
        with contextlib.suppress(pynvml.NVMLError):
            used = _processes(pynvml.nvmlDeviceGetHandleByUUID(engine.device_uuid))
            # In a container, NVML may report the host's process ids. This process is then the one
            # that was not listed before.
            new = used.keys() - self._others
            ours = {os.getpid()} & new or new
            if len(ours) == 1 and (size := used[ours.pop()]):
                return size
        free, total = engine.memory()
        return min(total - free, _LARGEST_CONTEXT)

    def apply(self, engine: Engine) -> None:
        engine.failure()  # This runs a kernel, so that the memory for a first launch is counted.
        total = engine.memory()[1]
        limit = min(total, int(total * self._amount / 100 if self._percent else self._amount))
        taken = self._context_bytes(engine) if engine.device_uuid else 0
        if (left := limit - taken - HEADROOM_BYTES) < _MIB:
            context = f"CUDA itself takes {taken // _MIB:,} MiB, and " if taken else ""
            raise InvalidRequest(
                f"--memory {self._text} leaves no room for a table: {context}requests keep "
                f"{HEADROOM_BYTES // _MIB} MiB"
            )
        engine.limit_memory(limit, taken)
        _log.info(
            "taking at most %d MiB of %s, of which %d MiB are for tables",
            limit // _MIB,
            engine.device,
            left // _MIB,
        )
