"""Records the kernels that ops call, and lays their arrays out in memory that is used again."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hotrows._common.dtypes import DENSE
from hotrows_server._native import Buffer
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import View

_ALIGNMENT = 256  # As a buffer's own, since the libraries choose their kernels by it.
_KERNELS = frozenset({"map", "reduce", "matmul", "rows"})
_SHORT_CUTS = frozenset({"convolve", "pool", "normalise", "activate"})


@dataclass(eq=False)
class _Slot:
    """Stands for a buffer, which is needed from one call to another."""

    size: int
    first: int
    last: int
    on_host: bool = False
    first_call: int | None = None  # To use it.
    offset: int = 0


class Call(NamedTuple):
    kernel: str
    arguments: tuple[Any, ...]


def _map_views(value: Any, change: Callable[[View], View]) -> Any:
    if type(value) is list:
        return [_map_views(each, change) for each in value]
    is_view = type(value) is tuple and len(value) == 5 and isinstance(value[0], Buffer | _Slot)
    return change(value) if is_view else value


def _lay_out(slots: Iterable[_Slot]) -> int:
    """Put each in the lowest gap that is free for all its life, and return the bytes in all."""
    live: list[_Slot] = []
    most = 0
    for slot in sorted(slots, key=lambda slot: slot.first):
        live = [other for other in live if other.last >= slot.first]
        at = 0
        for other in live:
            if slot.offset + slot.size <= other.offset:
                break
            slot.offset, at = other.offset + other.size, at + 1
        live.insert(at, slot)
        most = max(most, slot.offset + slot.size)
    return most


class Recording:
    """Stands for a device's kernels, as those of `backend`.

    On a GPU they also run, on whatever their arrays hold: that tells which short cuts are taken,
    and has the libraries make the plans that a capture needs.
    """

    def __init__(self, real: Backend) -> None:
        self._backend, self._real, self._runs = real, real.kernels, real.gpu is not None
        self.calls: list[Call] = []
        self.constant_bytes = 0  # Of the uploads, which happen once, and which the calls keep.
        self._slots: list[_Slot] = []
        self._slot_of: dict[int, _Slot] = {}  # By the buffer's id, so that it can be freed.

    def backend(self) -> Backend:
        stand_in = copy.copy(self._backend)
        stand_in.kernels = self  # type: ignore[assignment]
        return stand_in

    def allocate(self, size: int) -> Buffer:
        buffer, now = self._real.allocate(size), len(self.calls)
        self._slots.append(slot := _Slot(-(-size // _ALIGNMENT) * _ALIGNMENT, now, now))
        self._slot_of[id(buffer)] = slot
        return buffer

    def upload(self, to: View, address: int) -> None:
        self._real.upload(to, address)
        self._slot_of.pop(id(to[0])).size = 0
        self.constant_bytes += to[0].nbytes

    def missing(self) -> dict[str, str]:
        return self._real.missing()

    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        if kernel not in _KERNELS | _SHORT_CUTS:  # Such as a download, which a replay cannot do.
            raise AttributeError(f"{kernel} cannot be recorded")

        def call(*arguments: Any) -> Any:
            asks = self._runs or kernel in _SHORT_CUTS
            done = getattr(self._real, kernel)(*arguments) if asks else None
            if done is not False:
                noted = tuple(_map_views(each, self._note) for each in arguments)
                self.calls.append(Call(kernel, noted))
            return done

        return call

    def _note(self, view: View) -> View:
        if (slot := self._slot_of.get(id(view[0]))) is None:
            return view
        slot.last = max(slot.last, len(self.calls))
        if slot.first_call is None:
            slot.first_call = len(self.calls)
        return slot, *view[1:]

    def given(self, view: View, *, on_host: bool = False) -> View:
        """Note an array that is filled before the first call."""
        noted = self._note(view)
        noted[0].first, noted[0].on_host = -1, on_host
        return noted

    def wanted(self, view: View, *, on_host: bool) -> View:
        """Note one that is read after the last, once all have been made."""
        noted = self._note(view)
        noted[0].on_host = on_host
        return noted

    def lay_out(self) -> tuple[int, int]:
        """Return the bytes that are needed on the device, and on the host."""
        on_device = _lay_out(slot for slot in self._slots if slot.size and not slot.on_host)
        return on_device, _lay_out(slot for slot in self._slots if slot.size and slot.on_host)


def placed(value: Any, device: Buffer, host: Buffer) -> Any:
    """Return a view, or a call's argument, with these buffers in place of its slots."""

    def place(view: View) -> View:
        slot, offset, code = view[:3]
        if not isinstance(slot, _Slot):
            return view
        start = slot.offset // DENSE[code].itemsize
        return host if slot.on_host else device, start + offset, *view[2:]

    return _map_views(value, place)
