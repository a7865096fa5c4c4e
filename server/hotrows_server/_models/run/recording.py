"""This module records the kernels that ops call, and plans the memory of their buffers.

Buffers whose lifetimes do not overlap share the same bytes of an arena.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from hotrows._common.dtypes import DENSE
from hotrows_server._native import Buffer, check_cancelled
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import View

# This matches real buffers, because cuBLASLt and cuDNN choose their kernels by alignment.
_ALIGNMENT = 256
_KERNELS = frozenset({"map", "reduce", "matmul", "rows"})
_OPTIONAL_KERNELS = frozenset({"convolve", "pool", "normalise", "activate"})


@dataclass(eq=False)
class _Block:
    """A `_Block` is a buffer's range in an arena. It is live from call `first` to call `last`."""

    size: int
    first: int
    last: int
    on_host: bool = False
    first_call: int | None = None  # The index of the first call that uses the buffer.
    offset: int = 0


# A call is a kernel's name and its arguments, with blocks in place of the temporary buffers.
KernelCall = tuple[str, list[Any]]


def _map_views(value: Any, change: Callable[[View], View]) -> Any:
    if type(value) is list:
        return [_map_views(each, change) for each in value]
    is_view = type(value) is tuple and len(value) == 5 and isinstance(value[0], Buffer | _Block)
    return change(value) if is_view else value


def _assign_offsets(blocks: Iterable[_Block]) -> int:
    """Put each block in the lowest gap that is free for its lifetime, and return the peak size."""
    live: list[_Block] = []
    peak = 0
    for block in sorted(blocks, key=lambda block: block.first):
        check_cancelled()
        live = [other for other in live if other.last >= block.first]
        at = 0
        for other in live:
            if block.offset + block.size <= other.offset:
                break
            block.offset, at = other.offset + other.size, at + 1
        live.insert(at, block)
        peak = max(peak, block.offset + block.size)
    return peak


class KernelRecorder:
    """A `KernelRecorder` takes the place of a backend's kernels, and records the calls to them.

    On a GPU the kernels also run, on whatever their arrays hold. That shows which optional kernels
    are used, and makes cuBLASLt and cuDNN build the plans that graph capture needs.
    """

    def __init__(self, real: Backend) -> None:
        self._backend, self._real, self._executes = real, real.kernels, real.gpu is not None
        self.calls: list[KernelCall] = []
        self.slice_starts: set[int] = set()  # The calls that wait for all earlier ones to finish.
        # Uploads happen only once, and the recorded calls keep their buffers alive.
        self.constant_bytes = 0
        self._blocks: list[_Block] = []
        # The key is the buffer's id, so that the buffer can be freed.
        self._block_of: dict[int, _Block] = {}

    def backend(self) -> Backend:
        recording = copy.copy(self._backend)
        recording.kernels = self  # type: ignore[assignment]
        return recording

    def allocate(self, size: int) -> Buffer:
        buffer, now = self._real.allocate(size), len(self.calls)
        self._blocks.append(block := _Block(-(-size // _ALIGNMENT) * _ALIGNMENT, now, now))
        self._block_of[id(buffer)] = block
        return buffer

    def upload(self, to: View, address: int) -> None:
        self._real.upload(to, address)
        self._block_of.pop(id(to[0])).size = 0
        self.constant_bytes += to[0].nbytes

    def synchronize(self) -> None:
        self._real.synchronize()
        self.slice_starts.add(len(self.calls))

    def missing(self) -> dict[str, str]:
        return self._real.missing()

    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        if kernel not in _KERNELS | _OPTIONAL_KERNELS:  # A download, say, cannot be replayed.
            raise AttributeError(f"{kernel} cannot be recorded")

        def call(*arguments: Any) -> Any:
            check_cancelled()
            execute = self._executes or kernel in _OPTIONAL_KERNELS
            done = getattr(self._real, kernel)(*arguments) if execute else None
            if done is not False:
                self.calls.append((kernel, _map_views(list(arguments), self._track)))
            return done

        return call

    def _track(self, view: View) -> View:
        if (block := self._block_of.get(id(view[0]))) is None:
            return view
        block.last = max(block.last, len(self.calls))
        if block.first_call is None:
            block.first_call = len(self.calls)
        return block, *view[1:]

    def mark_input(self, view: View, *, on_host: bool = False) -> View:
        """Mark an array that is filled before the first call."""
        tracked = self._track(view)
        tracked[0].first, tracked[0].on_host = -1, on_host
        return tracked

    def mark_output(self, view: View, *, on_host: bool) -> View:
        """Mark an array that is read after the last call. Call this once all calls are recorded."""
        tracked = self._track(view)
        tracked[0].on_host = on_host
        return tracked

    def plan_memory(self) -> tuple[int, int]:
        """Assign the offsets, and return the sizes of the device arena and the host arena."""
        on_device = [block for block in self._blocks if block.size and not block.on_host]
        on_host = [block for block in self._blocks if block.size and block.on_host]
        return _assign_offsets(on_device), _assign_offsets(on_host)


def resolve(value: Any, device: Buffer, host: Buffer) -> Any:
    """Return a view or a call's argument with its blocks replaced by locations in the arenas."""

    def resolve_view(view: View) -> View:
        block, offset, code = view[:3]
        if not isinstance(block, _Block):
            return view
        start = block.offset // DENSE[code].itemsize
        return host if block.on_host else device, start + offset, *view[2:]

    return _map_views(value, resolve_view)
