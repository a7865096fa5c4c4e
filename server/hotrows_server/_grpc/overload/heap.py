"""This module measures how much memory the process holds."""

import ctypes
import mmap
import sys


class _Mallinfo(ctypes.Structure):
    """A `_Mallinfo` is glibc's struct mallinfo2."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo is not None:
    _mallinfo.restype = _Mallinfo


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def allocated_bytes() -> int:
    """Return malloc's bytes in use, which include gRPC's buffers but not rows. This is slow."""
    if _mallinfo is None:
        return sys.maxsize
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)
