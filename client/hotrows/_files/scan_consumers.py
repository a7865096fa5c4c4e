"""This module has the two consumers of a scan's chunks: arrays in memory and an exported file."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk, ScanHeader
from hotrows._common.dtypes import FLOAT32, largest
from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.results import Version
from hotrows._common.table_file import TableMetadata

if TYPE_CHECKING:
    from hotrows._files.target import ExportTarget


class ArrayCollector:
    """An `ArrayCollector` collects a scan into one array of keys and one array of rows."""

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self._name = name
        self.keys: NDArray[Any] = np.empty(0, np.int64)
        self.rows: NDArray[Any] = np.empty((0, 0), dtype)
        self._filled = 0

    def begin(self, header: ScanHeader) -> None:
        settings, self._filled = header.settings, 0
        self.rows = np.empty((header.num_rows, settings.dim), self.rows.dtype)
        if settings.num_rows is not None:
            self.keys = np.arange(header.num_rows, dtype=np.int64)
        else:
            strings = settings.key_type == "string"
            self.keys = np.empty(header.num_rows, object if strings else settings.key_type)

    def add(self, chunk: Chunk) -> None:
        keys, rows, _ = chunk
        span = slice(self._filled, self._filled + len(rows))
        if keys is not None:
            self.keys[span] = keys
        if self.rows.dtype not in (rows.dtype, FLOAT32):
            self._check_range(rows := rows.astype(FLOAT32, copy=False))
        self.rows[span] = rows
        self._filled = span.stop

    def _check_range(self, rows: NDArray[np.float32]) -> None:
        limit = largest(self.rows.dtype)
        if (beyond := np.abs(rows) > limit).any():
            row, column = np.argwhere(beyond)[0].tolist()
            raise InvalidRequest(
                f"table '{self._name}': key {brief(self.keys.item(self._filled + row))} has a "
                f"value, in column {column}, that is out of range for {self.rows.dtype}, which "
                f"ends at {limit:g}",
                advice="read it as float32",
                reason=Reason.VALUE_OUT_OF_RANGE,
                table=self._name,
            )


class FileExporter:
    """A `FileExporter` writes a scan to the `ExportTarget` of an export."""

    def __init__(self, target: "ExportTarget", name: str, state: bool) -> None:
        self._target, self._name, self._state = target, name, state
        self.version: Version = 0

    def begin(self, header: ScanHeader) -> None:
        self.version = header.version
        about = TableMetadata(self._name, header.settings, header.steps if self._state else None)
        self._target.begin(about, header.num_rows)

    def add(self, chunk: Chunk) -> None:
        self._target.add(chunk)
