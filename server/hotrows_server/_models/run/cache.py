"""This module keeps a bounded LRU cache of programs, and the working memory that they share."""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable

from hotrows import OutOfMemory
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._models.run.program import Program
from hotrows_server._native import Buffer

# Clients choose the shapes, so the cache needs limits. The bytes are the programs' own constants,
# without the shared arenas.
_MAX_PROGRAMS, _MAX_KERNELS, _MAX_BYTES = 512, 100_000, 256 << 20
_MIN_ARENA_BYTES = 1 << 20


class ProgramCache:
    """A `ProgramCache` holds programs that share two arenas, one on the device and one on the host.

    A run must hold `lock` while it uses the cache or a program, and must end with `release`.
    """

    def __init__(self, compute: ComputeRunner) -> None:
        self._compute = compute
        self.lock = threading.Lock()
        # The most recently used is last.
        self.programs: OrderedDict[Hashable, Program] = OrderedDict()
        # These are the hashes of the keys whose compilation was cancelled, and of those whose runs
        # are too long for this cache. A key itself would keep a dropped model alive.
        self.cancelled: deque[int] = deque(maxlen=_MAX_PROGRAMS)
        self.too_long: deque[int] = deque(maxlen=_MAX_PROGRAMS)
        self._arenas: tuple[Buffer, Buffer] | None = None
        self._clear_requested = False
        # The metrics read these without the lock.
        self.runs = {"compiled": 0, "graph": 0, "kernels": 0}
        self.nbytes = 0

    def release(self) -> None:
        self.lock.release()
        if self._clear_requested:
            self.forget()

    def add(self, key: Hashable, program: Program) -> None:
        self.programs[key] = program
        self._evict()

    def get_arenas(self, on_device: int, on_host: int) -> tuple[Buffer, Buffer]:
        held = [each.nbytes for each in self._arenas or ()] or [0, 0]
        if self._arenas is None or on_device > held[0] or on_host > held[1]:
            # Programs hold addresses in the arenas, so growing an arena discards every program.
            # Growing by at least half makes that rare.
            sizes = [
                size if size >= max(needed, 1) else max(needed, size * 3 // 2, _MIN_ARENA_BYTES)
                for needed, size in zip((on_device, on_host), held, strict=True)
            ]
            self.clear()
            kernels, engine = self._compute.backend.kernels, self._compute.engine
            try:
                device = kernels.allocate(sizes[0])
            except OutOfMemory:
                device = kernels.allocate(on_device)
            self._arenas = device, kernels.allocate_staging(engine, sizes[1])
        return self._arenas

    def _evict(self) -> None:
        programs = self.programs
        nbytes = sum(program.nbytes for program in programs.values())
        kernels = sum(program.kernels for program in programs.values())
        while len(programs) > 1 and (
            len(programs) > _MAX_PROGRAMS or kernels > _MAX_KERNELS or nbytes > _MAX_BYTES
        ):
            _, oldest = programs.popitem(last=False)
            nbytes, kernels = nbytes - oldest.nbytes, kernels - oldest.kernels
        if self._arenas is not None:
            nbytes += self._arenas[0].nbytes
        self.nbytes = nbytes

    def clear(self) -> None:
        self.programs.clear()
        self._arenas = None
        self._evict()

    def forget(self) -> None:
        """Free all programs, and with them any model that has been dropped or replaced.

        This does not wait for a run in progress. That run frees the programs when it ends.
        """
        self._clear_requested = True
        while self._clear_requested and self.lock.acquire(blocking=False):
            try:
                self._clear_requested = False
                self.too_long.clear()  # A new model may get the hash of a dropped one.
                self.clear()
            finally:
                self.lock.release()
