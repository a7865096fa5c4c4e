"""How much memory the process holds."""

import ctypes
import mmap
import sys


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo is not None:
    _mallinfo.restype = _Mallinfo


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def allocated_bytes() -> int:
    """Return what malloc has in use: gRPC's buffers, but not tables' rows. It is slow."""
    if _mallinfo is None:
        return sys.maxsize
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)
