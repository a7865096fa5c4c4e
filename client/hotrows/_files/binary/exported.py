"""This module writes a table as safetensors, and reads such exports and the server's snapshots."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.dtypes import FLOAT32
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.strings import MAX_KEY_BYTES
from hotrows._common.table_file import (
    KEY_BYTES,
    KEY_ENDS,
    KEYS,
    METADATA_KEY,
    ROWS,
    STATE,
    Span,
    TableMetadata,
    int8_row_bytes,
    int8_values,
    lay_out,
)
from hotrows._files.sink import Sink
from hotrows._files.source import ReadOptions, Source
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import MappedTensor, ReadRows, SourceTensor


def open_exported(
    path: str, tensors: Mapping[str, SourceTensor], about: TableMetadata, options: ReadOptions
) -> Source:
    def expect(name: str, dtype: str, *shape: int | None) -> SourceTensor:
        tensor = tensors.get(name)
        if (
            tensor
            and tensor.dtype.name == dtype
            and len(tensor.shape) == len(shape)
            and all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=True))
        ):
            return tensor
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidRequest(
            f"by its hotrows metadata, tensor {name!r} should be {dtype} [{wanted}], "
            f"but it is {tensor.describe() if tensor else 'missing'}"
        )

    settings = about.settings
    details = {"exported from": f"table {brief(about.name)}"}
    if settings.dtype == "int8" and ROWS in tensors and tensors[ROWS].dtype == np.uint8:
        row_bytes = int8_row_bytes(settings.dim)
        rows = _decoded_int8(expect(ROWS, "uint8", settings.num_rows, row_bytes), settings.dim)
        details["values"] = "int8, read as float32"
    else:
        dtype = "float32" if settings.dtype == "int8" else settings.dtype
        rows = expect(ROWS, dtype, settings.num_rows, settings.dim)
    count = rows.shape[0]

    keys: SourceTensor | None = None
    if options.key_column not in (None, KEYS) and options.key_column is not False:
        raise InvalidRequest("it was written by hotrows, so key_column= can only be False")
    if options.key_column is not False and (settings.num_rows is None or options.key_column):
        details["keys"] = "the table's"
        if settings.key_type == "string":
            keys = _StringKeys(expect(KEY_ENDS, "int64", count), expect(KEY_BYTES, "uint8", None))
        else:
            keys = expect(KEYS, settings.key_type, count)

    state = expect(STATE, "float32", count, None) if STATE in tensors else None
    if about.steps is not None:
        details["training"] = f"resumes after step {about.steps:,}"
    return TensorSource(path, "safetensors", options, rows, keys, details, about, state)


def _decoded_int8(packed: SourceTensor, dim: int) -> SourceTensor:
    def decode(rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):  # The server rejects values that are not finite.
            return int8_values(rows, dim)

    return MappedTensor(packed, FLOAT32, dim, decode)


class _StringKeys(SourceTensor):
    """This tensor reads string keys from their concatenated bytes and their end offsets."""

    def __init__(self, ends: SourceTensor, data: SourceTensor) -> None:
        self._ends, self._data = ends, data
        self.dtype, self.shape = np.dtype(object), ends.shape

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        (size,) = self._data.shape

        def read(start: int, stop: int) -> NDArray[Any]:
            edges = read_ends(start - 1, stop) if start else np.append(0, read_ends(0, stop))
            lengths = np.diff(edges)
            bad = (lengths < 0) | (lengths > MAX_KEY_BYTES) | (edges[1:] > size)
            bad[-1] |= stop == self.shape[0] and edges[-1] != size
            if bad.any():
                row = start + int(bad.argmax())
                raise InvalidRequest(f"tensor {KEY_ENDS!r} is damaged at row {row} (from 0)")
            data = read_data(int(edges[0]), int(edges[-1])).tobytes()
            bounds = pairwise((edges - edges[0]).tolist())
            return np.array([data[first:last] for first, last in bounds], dtype=object)

        with self._ends.open() as read_ends, self._data.open() as read_data:
            yield read


class SafetensorsSink(Sink):
    """A `SafetensorsSink` writes each chunk at its offsets in the tensors, and the header last."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        self._file, self._settings, self._num_rows = file, about.settings, num_rows
        self._file_metadata = {METADATA_KEY: about.to_json()}
        self._spans: dict[str, Span] = {}
        self._written: dict[str, int] = {}  # The bytes written so far to each tensor.

    def _tensors(self, chunk: Chunk) -> dict[str, NDArray[Any]]:
        """Return the chunk's part of each tensor, in the order of the tensors in the file."""
        values = ({} if chunk.state is None else {STATE: chunk.state}) | {ROWS: chunk.rows}
        if chunk.keys is None or self._settings.num_rows is not None:
            return values
        if self._settings.key_type != "string":
            return {KEYS: chunk.keys.astype(self._settings.key_type, copy=False), **values}
        encoded = list(map(str.encode, chunk.keys.tolist()))
        ends = self._written.get(KEY_BYTES, 0) + np.fromiter(map(len, encoded), np.int64).cumsum()
        return {KEY_ENDS: ends, **values, KEY_BYTES: np.frombuffer(b"".join(encoded), np.uint8)}

    def add(self, chunk: Chunk) -> None:
        tensors = self._tensors(chunk)
        if not self._spans:
            spans = {n: Span(a.dtype, (self._num_rows, *a.shape[1:])) for n, a in tensors.items()}
            _, self._spans = lay_out(spans, self._file_metadata)
            self._written = dict.fromkeys(spans, 0)
        for name, span in self._spans.items():
            self._file.seek(span.start + self._written[name])
            self._file.write(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data)
            self._written[name] += tensors[name].nbytes

    def finish(self) -> None:
        if span := self._spans.get(KEY_BYTES):
            self._spans[KEY_BYTES] = span._replace(shape=(self._written[KEY_BYTES],))
        self._file.seek(0)
        self._file.write(lay_out(self._spans, self._file_metadata)[0])
