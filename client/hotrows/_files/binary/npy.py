"""This module reads NumPy's .npy and .npz files, and writes .npy. It never unpickles anything."""

import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.table_file import Span, TableMetadata
from hotrows._files.conversion import rows_per_chunk
from hotrows._files.infer.named_tensors import open_named
from hotrows._files.infer.single_array import open_single_array
from hotrows._files.sink import Sink
from hotrows._files.source import CHUNK_BYTES, ReadOptions, Source, reject_other_options
from hotrows._files.tensors import FileTensor, SourceTensor, UnreadableTensor, check_size

MAGIC = b"\x93NUMPY"
# An exported matrix starts at this offset, whereas NumPy's own files start at 128. The format has
# no room for metadata, so the offset tells the reader that no column of the matrix holds keys.
EXPORT_START = 448
_MAX_HEADER_BYTES = 1 << 20  # NumPy's limit is too low for records with one field per dimension.


def _read_header(what: str, file: IO[bytes], size: int) -> tuple[Span, bool]:
    """Parse a .npy header. Return the array's span, and whether the array is in Fortran order."""
    try:
        major, _ = npy_format.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"its version is {major}")
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran, dtype = read(file, max_header_size=_MAX_HEADER_BYTES)
        if min(shape, default=0) < 0 or dtype.shape or not dtype.itemsize:
            raise ValueError(f"it describes {dtype} {list(shape)}")
    # NumPy parses the header as Python, which can raise many exceptions.
    except Exception as error:
        raise InvalidRequest(f"{what} has no valid .npy header: {brief(str(error))}") from None
    span = Span(dtype, shape, file.tell())
    if not dtype.hasobject:
        check_size(what, span.start + span.nbytes, size)
    return span, fortran


def _pickled(span: Span) -> SourceTensor:
    advice = "pickles can run code, so save it as numbers or strings, as with astype(str)"
    return UnreadableTensor("pickled objects", span.shape, advice)


def npy_tensor(path: str) -> SourceTensor:
    with open(path, "rb") as file:
        span, fortran = _read_header("it", file, os.fstat(file.fileno()).st_size)
    return _pickled(span) if span.dtype.hasobject else FileTensor.at(path, span, fortran=fortran)


def open_npy(path: str, options: ReadOptions) -> Source:
    array = npy_tensor(path)
    exported = isinstance(array, FileTensor) and array.start == EXPORT_START
    return open_single_array(path, "npy", array, options, reject_id_column=not exported)


@contextmanager
def open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        RuntimeError,  # The compression is unknown, or the archive needs a password.
        UnicodeDecodeError,
    ) as error:
        cause = str(error)[:200] or "it ends early"
        raise InvalidRequest(f"the zip archive is damaged or cut short: {cause}") from None


@contextmanager
def _open_member(path: str, member: str, fortran: bool) -> Iterator[IO[bytes]]:
    with open_zip(path) as archive, archive.open(member) as file:
        if not fortran:
            yield _ForwardOnlyFile(file)  # type: ignore[misc]
            return
        # In Fortran order, each row is spread over the whole member. A zip member can only be read
        # sequentially, so it is copied to a seekable file.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, CHUNK_BYTES)
            yield copy


class _ForwardOnlyFile:
    """This wrapper seeks forward by reading, because zipfile skips the CRC check after a seek."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.tell = file.tell
        self.readinto = file.readinto  # type: ignore[attr-defined]

    def seek(self, position: int) -> None:
        self._file.read(position - self._file.tell())


def open_npz(path: str, options: ReadOptions) -> Source:
    tensors: dict[str, SourceTensor] = {}
    with open_zip(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name.startswith("__MACOSX/") or member.is_dir():
                continue
            with archive.open(member) as file:
                if name == member.filename and file.read(len(MAGIC)) != MAGIC:
                    continue
                file.seek(0)
                span, fortran = _read_header(f"array {brief(name)}", file, member.file_size)
            if name in tensors:
                raise InvalidRequest(f"two of its arrays are named {brief(name)}")
            opener = partial(_open_member, path, member.filename, fortran)
            stored = FileTensor(opener, span, fortran=fortran)
            tensors[name] = _pickled(span) if span.dtype.hasobject else stored
    reject_other_options(options, "a .npz", "tensor", "key_column")
    return open_named(path, "npz", tensors, options)


def _header_fields(dtype: np.dtype[Any], shape: tuple[int, ...]) -> dict[str, Any]:
    return {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}


class NpySink(Sink):
    """An `NpySink` writes a dense table as a matrix, and a keyed table as (key, row) records."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        settings = about.settings
        self._file, self._settings, self._num_rows = file, settings, num_rows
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
        shape = int(self._num_rows), self._settings.dim
        # Format the header exactly as NumPy does, for readers that do not parse Python.
        text = repr(_header_fields(self._values, shape)).removesuffix("}") + ", }"
        self._file.write(magic + size.to_bytes(2, "little") + f"{text:<{size - 1}}\n".encode())

    def _start_records(self, key: str) -> None:
        self._record = np.dtype([("key", key), ("row", self._values, (self._settings.dim,))])
        fields = _header_fields(self._record, (self._num_rows,))
        npy_format.write_array_header_1_0(self._file, fields)

    def _write_records(self, keys: NDArray[Any], rows: NDArray[Any]) -> None:
        step = rows_per_chunk(self._record.itemsize)
        for start in range(0, len(keys), step):
            run = slice(start, start + step)
            records = np.empty(len(keys[run]), self._record)
            records["key"], records["row"] = keys[run], rows[run]
            self._file.write(records.view(np.uint8).data)

    def add(self, chunk: Chunk) -> None:
        rows = np.ascontiguousarray(chunk.rows, self._values)
        if chunk.keys is None or self._settings.num_rows is not None:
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
