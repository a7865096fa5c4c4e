"""This module runs models, and keeps a bounded LRU cache of their programs by input shape."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from hotrows import Error, InvalidRequest, OutOfMemory, Timeout
from hotrows._common.arrays import to_host
from hotrows._common.formatting import brief
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._models.model import Model
from hotrows_server._models.run.binding import check_fits
from hotrows_server._models.run.program import Program
from hotrows_server._native import Buffer, Reads, Stale, defer_cancellation
from hotrows_server.dense._errors import with_prefix

# Clients choose the shapes, so the cache needs limits. The bytes are the programs' own constants,
# without the shared arenas.
_MAX_PROGRAMS, _MAX_KERNELS, _MAX_BYTES = 512, 100_000, 256 << 20
_MIN_ARENA_BYTES = 1 << 20
_MAX_HOST_INPUT_VALUES = 1 << 16
# If every caller's timeout were shorter than a compilation, the model could never run. So when a
# cancelled compilation is tried again, it cannot be cancelled for this long.
_RETRY_GRACE_SECONDS = 0.5


def _key(model: Model, given: Mapping[str, Any], reads: Reads | None, to_gpu: bool) -> Hashable:
    """Return the cache key, which covers everything that a program depends on."""
    parts: list[Hashable] = [model, to_gpu, reads and reads.signature()]
    for name, value in given.items():
        if not hasattr(value, "shape"):
            parts += name, value
            continue
        parts += name, value.shape, value.dtype, type(value) is np.ndarray
        if name in model.host_inputs:
            if value.size > _MAX_HOST_INPUT_VALUES:
                raise InvalidRequest(
                    f"input {brief(name)} decides a shape, so may have up to "
                    f"{_MAX_HOST_INPUT_VALUES:,} values, not {value.size:,}"
                )
            port = next(port for port in model.inputs if port.name == name)
            check_fits(name, value, port.dtype)
            parts.append(to_host(value).tobytes())
    return tuple(parts)


class Runner:
    """A `Runner` runs models one at a time, so that all programs can share two arenas.

    It is thread-safe. `find_model` returns the current model of a name, and waits for any switch of
    tables to finish.
    """

    def __init__(self, compute: ComputeRunner, find_model: Callable[[str], Model]) -> None:
        self._compute, self._find_model = compute, find_model
        self._lock = threading.Lock()
        # The most recently used is last.
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        # These are the hashes of the keys whose compilation was cancelled. A key itself would keep
        # a dropped model alive.
        self._cancelled: deque[int] = deque(maxlen=_MAX_PROGRAMS)
        self._arenas: tuple[Buffer, Buffer] | None = None
        self._clear_requested = False
        # The metrics read these without the lock.
        self.runs = {"compiled": 0, "graph": 0, "kernels": 0}
        self.nbytes = 0

    @property
    def programs(self) -> int:
        return len(self._programs)

    def run(
        self,
        name: str,
        given: Mapping[str, Any],
        reads: Reads | None,
        deadline: float,
        *,
        to_gpu: bool = False,
    ) -> tuple[dict[str, Any], int]:
        """Run a model, and return its outputs and the version that was read.

        This raises Stale if the request must be validated and run again.
        """
        seconds = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        if seconds <= 0 or not self._lock.acquire(timeout=seconds):
            raise Timeout("the run's time ran out before it started; allow a longer timeout")
        try:
            model = self._find_model(name)
            try:
                program = self._program(model, given, reads, to_gpu)
                result = program.run(given, reads)
            except Error as error:
                self._check_current(model, reads)
                if type(error) is InvalidRequest:
                    raise with_prefix(f"model '{name}': ", error) from None
                raise
            self._check_current(model, reads)
            return result
        finally:
            self._lock.release()
            if self._clear_requested:
                self.forget()

    def _check_current(self, model: Model, reads: Reads | None) -> None:
        """Raise Stale if a switch has replaced the model or the tables during the run.

        The rows could then be from a later release than the model, or have changed their shape.
        """
        if self._find_model(model.name) is not model or (reads is not None and reads.stale()):
            raise Stale

    def _program(
        self,
        model: Model,
        given: Mapping[str, Any],
        reads: Reads | None,
        to_gpu: bool,
    ) -> Program:
        program = self._programs.get(key := _key(model, given, reads, to_gpu))
        if program is not None:
            self._programs.move_to_end(key)
            self.runs["graph" if program.captured else "kernels"] += 1
            return program
        if is_retry := hash(key) in self._cancelled:
            self._cancelled.remove(hash(key))
        defer_cancellation(_RETRY_GRACE_SECONDS if is_retry else 0)
        try:
            self._programs[key] = program = self._compile(model, given, reads, to_gpu)
        except Timeout:
            self._cancelled.append(hash(key))
            raise
        finally:
            defer_cancellation(0)
        self.runs["compiled"] += 1
        self._evict()
        return program

    def _compile(
        self, model: Model, given: Mapping[str, Any], reads: Reads | None, to_gpu: bool
    ) -> Program:
        shapes = [] if reads is None else reads.results()
        while True:
            try:
                return Program(model, given, shapes, to_gpu, self._compute, self._get_arenas)
            except OutOfMemory:
                if self._arenas is None:
                    raise
            self._clear()  # Freeing the cache may leave enough memory.

    def _get_arenas(self, on_device: int, on_host: int) -> tuple[Buffer, Buffer]:
        held = [each.nbytes for each in self._arenas or ()] or [0, 0]
        if self._arenas is None or on_device > held[0] or on_host > held[1]:
            # Programs hold addresses in the arenas, so growing an arena discards every program.
            # Growing by at least half makes that rare.
            sizes = [
                size if size >= max(needed, 1) else max(needed, size * 3 // 2, _MIN_ARENA_BYTES)
                for needed, size in zip((on_device, on_host), held, strict=True)
            ]
            self._clear()
            kernels, engine = self._compute.backend.kernels, self._compute.engine
            try:
                device = kernels.allocate(sizes[0])
            except OutOfMemory:
                device = kernels.allocate(on_device)
            self._arenas = device, kernels.allocate_staging(engine, sizes[1])
        return self._arenas

    def _evict(self) -> None:
        programs = self._programs
        nbytes = sum(program.nbytes for program in programs.values())
        kernels = sum(program.kernels for program in programs.values())
        while len(programs) > 1 and (
            len(programs) > _MAX_PROGRAMS or kernels > _MAX_KERNELS or nbytes > _MAX_BYTES
        ):
            _, oldest = programs.popitem(last=False)
            nbytes, kernels = nbytes - oldest.nbytes, kernels - oldest.kernels
        if self._arenas is not None:
            nbytes += self._arenas[0].nbytes + self._compute.backend.kernels.graph_bytes()
        self.nbytes = nbytes

    def _clear(self) -> None:
        self._programs.clear()
        self._arenas = None
        self._evict()

    def forget(self) -> None:
        """Free all programs, and with them any model that has been dropped or replaced.

        This does not wait for a run in progress. That run frees the programs when it ends.
        """
        self._clear_requested = True
        while self._clear_requested and self._lock.acquire(blocking=False):
            try:
                self._clear_requested = False
                self._clear()
            finally:
                self._lock.release()
