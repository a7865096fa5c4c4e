"""This module exports a table as a .npy file."""

import os
import tempfile
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.table_file import TableMetadata
from hotrows._files.binary.npy import EXPORT_START
from hotrows._files.conversion import rows_per_chunk
from hotrows._files.sink import Sink


def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> dict[str, Any]:
    return {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}


class NpySink(Sink):
    """An `NpySink` writes a dense table as a matrix, and a keyed table as (key, row) records."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        super().__init__(file, about, num_rows)
        settings = about.settings
        # The format does not support bfloat16, and float32 holds those values exactly.
        self._values = np.dtype("<f2" if settings.dtype == "float16" else "<f4")
        self._spill = None
        if settings.num_rows is not None:
            self._start_matrix()
        elif settings.key_type != "string":
            self._start_records(settings.key_type)
        else:
            # Every record is as wide as the longest key, so the chunks go to a temporary file until
            # that length is known.
            folder = os.path.dirname(file.name)
            self._spill = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (close() does)
            self._spilled = 0
            self._longest = 1

    def _start_matrix(self) -> None:
        magic = npy_format.magic(1, 0)
        size = EXPORT_START - len(magic) - 2
        shape = int(self._num_rows), self._metadata.settings.dim
        # Format the header exactly as NumPy does, for readers that do not parse Python.
        text = repr(_header(self._values, shape)).removesuffix("}") + ", }"
        self._file.write(magic + size.to_bytes(2, "little") + f"{text:<{size - 1}}\n".encode())

    def _start_records(self, key: str) -> None:
        self._record = np.dtype(
            [("key", key), ("row", self._values, (self._metadata.settings.dim,))]
        )
        npy_format.write_array_header_1_0(self._file, _header(self._record, (self._num_rows,)))

    def _write_records(self, keys: NDArray[Any], rows: NDArray[Any]) -> None:
        step = rows_per_chunk(self._record.itemsize)
        for start in range(0, len(keys), step):
            run = slice(start, start + step)
            records = np.empty(len(keys[run]), self._record)
            records["key"], records["row"] = keys[run], rows[run]
            self._file.write(records.view(np.uint8).data)

    def add(self, chunk: Chunk) -> None:
        rows = np.ascontiguousarray(chunk.rows, self._values)
        if chunk.keys is None or self._metadata.settings.num_rows is not None:
            self._file.write(rows.reshape(-1).data)
        elif self._spill is None:
            self._write_records(chunk.keys, rows)
        else:
            for key in chunk.keys:
                if key.endswith("\0"):
                    raise InvalidRequest(
                        f"the key {brief(key)} ends in a NUL, which NumPy drops; "
                        "export to safetensors or Parquet"
                    )
            step = rows_per_chunk(4 * max(map(len, chunk.keys), default=0))
            for start in range(0, len(rows), step):
                keys = chunk.keys[start : start + step].astype(str)
                self._longest = max(self._longest, keys.itemsize // 4)
                np.save(self._spill, keys)
                np.save(self._spill, rows[start : start + step])
                self._spilled += 1

    def finish(self) -> None:
        if self._spill:
            self._start_records(f"<U{self._longest}")
            self._spill.seek(0)
            for _ in range(self._spilled):
                self._write_records(np.load(self._spill), np.load(self._spill))
            self.close()

    def close(self) -> None:
        if self._spill:
            self._spill.close()
