"""This module exports a table as a safetensors file."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.table_file import (
    KEY_BYTES,
    KEY_ENDS,
    KEYS,
    METADATA_KEY,
    ROWS,
    STATE,
    Span,
    TableMetadata,
    lay_out,
)
from hotrows._files.sink import Sink


class SafetensorsSink(Sink):
    """A `SafetensorsSink` writes each chunk at its offsets in the tensors, and the header last."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        super().__init__(file, about, num_rows)
        self._file_metadata = {METADATA_KEY: about.to_json()}
        self._spans: dict[str, Span] = {}
        self._written: dict[str, int] = {}  # The bytes written so far to each tensor.

    def _tensors(self, chunk: Chunk) -> dict[str, NDArray[Any]]:
        settings = self._metadata.settings
        keys = ends = data = None
        if chunk.keys is not None and settings.num_rows is None:
            if settings.key_type == "string":
                encoded = list(map(str.encode, chunk.keys.tolist()))
                ends = np.fromiter(map(len, encoded), np.int64).cumsum()
                ends += self._written.get(KEY_BYTES, 0)
                data = np.frombuffer(b"".join(encoded), np.uint8)
            else:
                keys = chunk.keys.astype(settings.key_type, copy=False)
        tensors = {
            KEYS: keys,
            KEY_ENDS: ends,
            STATE: chunk.state,
            ROWS: chunk.rows,
            KEY_BYTES: data,
        }
        return {name: array for name, array in tensors.items() if array is not None}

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
