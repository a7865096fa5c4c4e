"""This module runs models, and compiles a program for each new set of input shapes."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from hotrows import Error, InvalidRequest, OutOfMemory, Timeout
from hotrows._common.arrays import to_host
from hotrows._common.formatting import brief
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._models.model import Model
from hotrows_server._models.run.binding import check_fits
from hotrows_server._models.run.cache import ProgramCache
from hotrows_server._models.run.program import Program
from hotrows_server._models.short_work import LongRequest
from hotrows_server._native import Reads, Stale, defer_cancellation
from hotrows_server.dense._errors import with_prefix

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
    """A `Runner` runs one short run and one long run at a time. Each kind has its own cache.

    It is thread-safe. `find_model` returns the current model of a name, and waits for any switch of
    tables to finish.
    """

    def __init__(self, compute: ComputeRunner, find_model: Callable[[str], Model]) -> None:
        self._compute, self._find_model = compute, find_model
        self._short, self._long = ProgramCache(compute), ProgramCache(compute)

    @property
    def programs(self) -> int:
        return len(self._short.programs) + len(self._long.programs)

    @property
    def runs(self) -> dict[str, int]:
        return {how: count + self._long.runs[how] for how, count in self._short.runs.items()}

    @property
    def nbytes(self) -> int:
        # All graphs run on one stream, so those of both caches share the libraries' workspace.
        held = self._short.nbytes + self._long.nbytes
        return held and held + self._compute.backend.kernels.graph_bytes()

    def run(
        self,
        name: str,
        given: Mapping[str, Any],
        reads: Reads | None,
        deadline: float,
        *,
        only_short: bool,
        to_gpu: bool = False,
    ) -> tuple[dict[str, Any], int]:
        """Run a model, and return its outputs and the version that was read.

        With `only_short`, this raises LongRequest, and leaves `reads` unused, if the run is not
        short. Without it, the run waits for its turn among the long ones. This raises Stale if the
        request must be validated and run again.
        """
        cache = self._short if only_short else self._long
        seconds = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        if seconds <= 0 or not cache.lock.acquire(timeout=seconds):
            raise Timeout("the run's time ran out before it started; allow a longer timeout")
        try:
            model = self._find_model(name)
            if only_short:
                self._compute.short_limits.check_reads(reads)
            try:
                program = self._program(cache, model, given, reads, to_gpu)
                result = program.run(given, reads)
            except Error as error:
                self._check_current(model, reads)
                if type(error) is InvalidRequest:
                    raise with_prefix(f"model '{name}': ", error) from None
                raise
            self._check_current(model, reads)
            return result
        finally:
            cache.release()

    def _check_current(self, model: Model, reads: Reads | None) -> None:
        """Raise Stale if a switch has replaced the model or the tables during the run.

        The rows could then be from a later release than the model, or have changed their shape.
        """
        if self._find_model(model.name) is not model or (reads is not None and reads.stale()):
            raise Stale

    def _program(
        self,
        cache: ProgramCache,
        model: Model,
        given: Mapping[str, Any],
        reads: Reads | None,
        to_gpu: bool,
    ) -> Program:
        program = cache.programs.get(key := _key(model, given, reads, to_gpu))
        if program is not None:
            cache.programs.move_to_end(key)
            cache.runs["graph" if program.captured else "kernels"] += 1
            return program
        if (hashed := hash(key)) in cache.too_long:
            raise LongRequest
        if is_retry := hashed in cache.cancelled:
            cache.cancelled.remove(hashed)
        defer_cancellation(_RETRY_GRACE_SECONDS if is_retry else 0)
        try:
            program = self._compile(cache, model, given, reads, to_gpu)
        except Timeout:
            cache.cancelled.append(hashed)
            raise
        except LongRequest:
            cache.too_long.append(hashed)
            raise
        finally:
            defer_cancellation(0)
        cache.runs["compiled"] += 1
        cache.add(key, program)
        return program

    def _compile(
        self,
        cache: ProgramCache,
        model: Model,
        given: Mapping[str, Any],
        reads: Reads | None,
        to_gpu: bool,
    ) -> Program:
        shapes, only_short = [] if reads is None else reads.results(), cache is self._short
        arguments = model, given, shapes, to_gpu, self._compute, cache.get_arenas, only_short
        with contextlib.suppress(OutOfMemory):
            return Program(*arguments)
        # Freeing the caches may leave enough memory.
        cache.clear()
        (self._long if only_short else self._short).forget()
        return Program(*arguments)

    def forget(self) -> None:
        """Free all programs, as soon as no run is using them."""
        self._short.forget()
        self._long.forget()
