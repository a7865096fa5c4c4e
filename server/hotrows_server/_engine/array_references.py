"""This module passes the arrays of a plan to the engine by address, without copying them."""

from typing import Any

import numpy as np

from hotrows._common.arrays import Array
from hotrows._common.dtypes import CODES
from hotrows._common.planning.plan import LOOKUP, Plan
from hotrows._common.strings import Strings
from hotrows.v1 import hotrows_pb2 as pb


def address_of(array: Array) -> int:
    address: int = array.ctypes.data if type(array) is np.ndarray else array.data.ptr
    return address


def describe(plans: list[Plan]) -> tuple[list[tuple[Any, ...]], bool]:
    """Return the plans in the engine's form, and whether any array is on the GPU.

    Each array becomes (address, dtype, shape, bytes, is on the GPU). The caller must keep the
    arrays alive while the engine uses them.
    """
    references: list[tuple[Any, ...]] = []
    on_gpu = False
    for plan in plans:
        # The engine reads NumPy ids directly, which is faster than building a reference here.
        if plan.kind == LOOKUP and type(plan.ids) is np.ndarray:
            references.append(plan)
            continue
        fields: list[Any] = list(plan)
        for at in range(2, 7):
            if type(array := fields[at]) is Strings:
                address = address_of(np.frombuffer(array.fields, np.uint8))
                fields[at] = address, pb.DTYPE_STRING, array.shape, len(array.fields), False
            elif array is not None:
                is_on_gpu = type(array) is not np.ndarray
                on_gpu |= is_on_gpu
                # This is `address_of`, inlined because a call costs a small write measurably.
                address = array.data.ptr if is_on_gpu else array.ctypes.data
                fields[at] = address, CODES[array.dtype], array.shape, array.nbytes, is_on_gpu
        references.append(tuple(fields))
    return references, on_gpu
