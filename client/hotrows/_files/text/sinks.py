"""This module exports a table as CSV, TSV or word2vec.

The writers never seek, because the file may be a gzip stream.
"""

from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.settings import Settings
from hotrows._files.infer.text_columns import value_names
from hotrows._files.sink import Sink
from hotrows._files.text import spreadsheet
from hotrows._files.text.keys import KeyTypeDetector
from hotrows._files.text.lines import LineBlock, StringArray, first_true, matches

# Apart from its sign, this is the only float32 whose shortest decimal form reads back as its
# neighbour when it is parsed by way of float64.
_ROUNDS_TWICE = np.uint32(0x15AE43FD).view(np.float32)


def _as_text(keys: NDArray[Any]) -> StringArray:
    return pc.cast(pa.array(keys), pa.string())


def _joined(parts: Any) -> bytes:
    whole = pa.ListArray.from_arrays([0, len(parts)], pc.cast(parts, pa.binary()))
    return bytes(pc.binary_join(whole, b"")[0].as_py())


def _lines(keys: StringArray | None, rows: NDArray[Any], delimiter: str) -> bytes:
    values = rows.astype(np.float32, copy=False).reshape(-1)
    cells = pc.cast(pa.array(values), pa.string())
    if (odd := np.abs(values) == _ROUNDS_TWICE).any():
        cells = pc.if_else(odd, pc.cast(pa.array(values.astype(np.float64)), pa.string()), cells)
    starts = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    vectors = pc.binary_join(pa.ListArray.from_arrays(starts, cells), delimiter)
    before = () if keys is None else (keys, delimiter)
    return _joined(pc.binary_join_element_wise(*before, vectors, "\n", ""))


def _binary_records(keys: StringArray, rows: NDArray[Any]) -> bytes:
    rows = np.ascontiguousarray(rows, "<f4")
    size = rows.shape[1] * rows.itemsize
    vectors = pa.Array.from_buffers(pa.binary(size), len(rows), [None, pa.py_buffer(rows)])
    keys, vectors = pc.cast(keys, pa.binary()), pc.cast(vectors, pa.binary())
    return _joined(pc.binary_join_element_wise(keys, b" ", vectors, b"\n", b""))


class DelimitedSink(Sink):
    """A `DelimitedSink` writes CSV or TSV: a header, then one line per row, with its key first."""

    def __init__(self, file: BinaryIO, settings: Settings, delimiter: str) -> None:
        self._file, self._delimiter = file, delimiter
        self._key_type = settings.key_type if settings.num_rows is None else None
        names = value_names(settings.dim)
        if self._key_type:
            names.insert(0, spreadsheet.KEY_NAMES[self._key_type])
        file.write(f"{delimiter.join(names)}\n".encode())

    def add(self, chunk: Chunk) -> None:
        keys = None
        if self._key_type and chunk.keys is not None:
            keys = spreadsheet.key_cells(_as_text(chunk.keys), self._key_type)
        self._file.write(_lines(keys, chunk.rows, self._delimiter))


class Word2vecSink(Sink):
    """A `Word2vecSink` writes a count line, then each key and its values, as text or raw float32.

    The format can neither escape a key nor state the type of its keys, so keys that would not load
    back are rejected.
    """

    def __init__(self, file: BinaryIO, num_rows: int, dim: int, *, binary: bool) -> None:
        self._file, self._binary = file, binary
        self._count = 0
        self._key_types = KeyTypeDetector()
        file.write(f"{num_rows} {dim}\n".encode())

    def add(self, chunk: Chunk) -> None:
        rows = np.arange(self._count, self._count + len(chunk.rows))
        self._count += len(rows)
        keys = rows if chunk.keys is None else chunk.keys
        words = _as_text(keys)
        if keys.dtype.kind not in "iu":
            if (bad := first_true(matches(words, r"|.*[\x00-\x20].*"))) is not None:
                cause = "is empty, or has a space or a control character"
                raise _export_error(f"the key {brief(keys[bad])} {cause}")
            if not self._key_types.is_decided:
                self._key_types.add(words, LineBlock("", words, rows))
        if self._binary:
            self._file.write(_binary_records(words, chunk.rows))
        else:
            self._file.write(_lines(words, chunk.rows, " "))

    def finish(self) -> None:
        if ambiguity := self._key_types.ambiguity():
            raise _export_error(ambiguity[1])


def _export_error(cause: str) -> InvalidRequest:
    return InvalidRequest(f"word2vec would not load back: {cause}; export to CSV or safetensors")
