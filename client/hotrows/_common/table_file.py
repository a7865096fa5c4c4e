"""This module defines how a table is stored in a safetensors file, for both exports and snapshots.

docs/storage.md describes the layout.
"""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from google.protobuf import json_format
from numpy.typing import NDArray

from hotrows._common.files import file_error
from hotrows._common.settings import Settings
from hotrows.v1 import hotrows_pb2 as pb

FORMAT = 1
METADATA_KEY = "hotrows"
ROWS, STATE, KEYS, KEY_ENDS, KEY_BYTES = "rows", "state", "keys", "key_ends", "key_bytes"

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 4096  # The first tensor is aligned to this, so that whole pages are written and read.
# The step and the offset precede the codes of an int8 row. See the engine's int8.h.
_SCALE_BYTES = 8


def int8_row_bytes(dim: int) -> int:
    return _SCALE_BYTES + -(-dim // 8) * 8


def int8_values(stored: NDArray[np.uint8], dim: int) -> NDArray[np.float32]:
    """Decode int8 rows, which hold a float32 step, a float32 offset and one code per value."""
    scales = stored[:, :_SCALE_BYTES].copy().view("<f4")
    codes = stored[:, _SCALE_BYTES : _SCALE_BYTES + dim]
    return np.asarray(codes * scales[:, :1] + scales[:, 1:])


def settings_to_json(settings: Settings) -> dict[str, Any]:
    return json_format.MessageToDict(settings.to_proto(), preserving_proto_field_name=True)


def settings_from_json(fields: Any) -> Settings:
    """Parse the output of `settings_to_json`, or raise ValueError."""
    try:
        return Settings.from_proto(json_format.ParseDict(fields, pb.TableSettings()))
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error)[:200]) from None


@dataclass(frozen=True)
class TableMetadata:
    """A `TableMetadata` describes the table in an exported file or a snapshot."""

    name: str
    settings: Settings
    steps: int | None = None  # This is set only in a file that training can resume from.
    shard: str | None = None  # This is "I/N" in a shard's snapshot.

    def to_json(self) -> str:
        settings = settings_to_json(self.settings)
        fields = {"format": FORMAT, "name": self.name, "settings": settings, "steps": self.steps}
        return json.dumps(fields | ({"shard": self.shard} if self.shard else {}))

    @classmethod
    def from_json(cls, text: str | bytes, file: str) -> Self:
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT:
                raise ValueError(f"it is of format {fields['format']}; upgrade hotrows")
            name, steps = fields["name"], fields["steps"]
            counted = steps is None or (type(steps) is int and 0 <= steps < 2**63)
            if not isinstance(name, str) or not counted:
                raise ValueError("its name or its count of steps is damaged")
            return cls(name, settings_from_json(fields["settings"]), steps, fields.get("shard"))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise file_error(file, f"cannot read its hotrows metadata: {error}") from None


class Span(NamedTuple):
    """A `Span` gives a tensor's dtype, its shape and its byte offset in a file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def lay_out(
    tensors: Mapping[str, Span], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, Span]]:
    """Return a file's header, and the tensors with their offsets: in the given order, with no gaps.

    The header's length does not depend on the size of the last tensor, so a writer can determine
    that size later.
    """
    fields: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, span in tensors.items():
        offsets = [end, end := end + span.nbytes]
        dtype = _DTYPE_NAMES[span.dtype]
        fields[name] = {"dtype": dtype, "shape": span.shape, "data_offsets": offsets}
    longest = len(json.dumps(fields["__metadata__"])) + 256 * (len(tensors) + 1)
    size = -(-longest // _ALIGNMENT) * _ALIGNMENT
    header = struct.pack("<Q", size - 8) + json.dumps(fields).encode().ljust(size - 8)
    return header, {
        name: span._replace(start=size + fields[name]["data_offsets"][0])
        for name, span in tensors.items()
    }
