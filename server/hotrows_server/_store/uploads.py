"""This module receives the bytes of models, and bounds how many such bytes all drafts hold."""

import io
import threading

from hotrows import InvalidRequest, OutOfMemory, Overloaded
from hotrows._common.dtypes import FLOATS
from hotrows._common.formatting import format_bytes
from hotrows._wire.protocol import check_model_size
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server import _native

MAX_DRAFT_BYTES = 4 << 30
# While a model is read, the host has its bytes, their parsed form, and the weights as arrays.
_COPIES = 3


class UploadBudget:
    """An `UploadBudget` counts the bytes of models that each open draft holds or has announced."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[object, int] = {}

    def claim(self, draft: object, size: int) -> None:
        """Raise a draft's share to `size` bytes, or fail if that would pass the limit."""
        limit = format_bytes(MAX_DRAFT_BYTES)
        if size > MAX_DRAFT_BYTES:
            raise InvalidRequest(
                f"the models of this release would take {format_bytes(size)}, over the limit of "
                f"{limit}; publish them in several"
            )
        with self._lock:
            others = sum(held for key, held in self._held.copy().items() if key is not draft)
            if others + size > MAX_DRAFT_BYTES:
                raise Overloaded(
                    f"other loads hold {format_bytes(others)} of models, and the limit for all is "
                    f"{limit}; try again later"
                )
            self._held[draft] = size

    def lower(self, draft: object, size: int) -> None:
        # This takes no lock, since the garbage collector may close a draft in the middle of
        # `claim`.
        if size:
            self._held[draft] = size
        else:
            self._held.pop(draft, None)


class Upload:
    """An `Upload` collects the ONNX bytes of one model as its chunks arrive."""

    def __init__(self, begin: pb.LoadRequest.BeginModel) -> None:
        self.name, self.size = begin.model, begin.size
        check_model_size(f"model '{self.name}'", self.size)
        if begin.dtype and begin.dtype not in FLOATS:
            raise InvalidRequest("a model's dtype must be one of floats, or be left out")
        self.dtype = FLOATS[begin.dtype].name if begin.dtype else None
        if _COPIES * self.size > (free := _native.host_free_bytes()):
            raise OutOfMemory(
                f"reading model '{self.name}' takes {format_bytes(_COPIES * self.size)} of host "
                f"memory, and {format_bytes(free)} are free; drop a model, or give the server more"
            )
        self._data = io.BytesIO()

    def add(self, chunk: bytes) -> None:
        if self._data.tell() + len(chunk) > self.size:
            raise InvalidRequest(
                f"model '{self.name}': more bytes came than the {self.size:,} announced"
            )
        self._data.write(chunk)

    def finish(self) -> bytes:
        if (came := self._data.tell()) != self.size:
            raise InvalidRequest(f"model '{self.name}': {came:,} bytes came, of {self.size:,}")
        return self._data.getvalue()
