"""This module writes an exported file atomically, in the format of its extension or `format=`."""

import gzip
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from hotrows._common.chunks import Chunk
from hotrows._common.errors import Error, InvalidRequest, StorageError
from hotrows._common.files import extension, sync_folder, to_path
from hotrows._common.formatting import brief
from hotrows._common.table_file import TableMetadata
from hotrows._files import text
from hotrows._files.binary.exported import SafetensorsSink
from hotrows._files.binary.npy import NpySink
from hotrows._files.optional_imports import require
from hotrows._files.parquet.sink import ParquetSink
from hotrows._files.sink import Sink

_SINKS: dict[str, Callable[[BinaryIO, TableMetadata, int], Sink]] = {
    "safetensors": SafetensorsSink,
    "npy": NpySink,
    "parquet": ParquetSink,
    **text.SINKS,
}
_EXTENSIONS = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "word2vec",
    ".vec": "word2vec",
    ".w2v": "word2vec",
    ".bin": "word2vec-binary",
}
_GZIP_LEVEL = 1  # On numeric text, higher levels take several times as long and save only a tenth.


class ExportTarget:
    """An `ExportTarget` is the destination of an export.

    It writes to a temporary file beside the destination, and renames that on commit. After any
    failure, the temporary file has been removed.
    """

    def __init__(self, path: Any, format: str | None, state: bool) -> None:
        self.path = to_path(path)
        suffix, self._gzipped = extension(self.path)
        if format is None and suffix not in _EXTENSIONS:
            raise self._error(
                f"its extension must be one of {', '.join(_EXTENSIONS)}; or pass format="
            )
        self.format = _EXTENSIONS[suffix] if format is None else format
        if not isinstance(self.format, str) or self.format not in _SINKS:
            raise self._error(f"format must be one of {', '.join(_SINKS)}, not {brief(format)}")
        if self._gzipped and self.format not in text.SINKS:
            raise self._error(f"{self.format} is not written gzipped; leave .gz out")
        if state and self.format != "safetensors":
            raise self._error(f"state=True needs safetensors, as {self.format} cannot hold it")
        if self.format == "parquet":
            require("pyarrow.parquet")
        self._final = os.path.realpath(self.path)  # A symbolic link keeps pointing at the export.
        self._folder = os.path.dirname(self._final)
        if not os.path.isdir(self._folder):
            raise self._error(f"there is no folder {self._folder}")
        if self.path.endswith(os.sep) or (
            os.path.exists(self._final) and not os.path.isfile(self._final)
        ):
            raise self._error("it is a folder or a device, not a regular file")
        self._temporary: str | None = None
        self._files: list[BinaryIO] = []  # The file on disk, followed by its gzip wrapper if any.
        self._sink: Sink | None = None
        self._rows_left = 0

    def _error(self, cause: str) -> InvalidRequest:
        return InvalidRequest(f"{self.path}: {cause}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError):
                cause = error.strerror or error
                raise StorageError(f"{self.path}: cannot write it: {cause}") from None
            if isinstance(error, InvalidRequest):
                raise self._error(str(error)) from None
            raise

    def begin(self, about: TableMetadata, num_rows: int) -> None:
        """Start the file, and discard anything that was written before."""
        self.discard()
        with self._writing():
            name = f".{os.path.basename(self._final)[:40]}.{secrets.token_hex(6)}.tmp"
            self._temporary = os.path.join(self._folder, name)
            file = open(self._temporary, "xb")  # noqa: SIM115 (commit or discard closes it)
            self._files.append(file)
            # Copy the permissions of the file that is replaced, so that a private file stays
            # private. Some file systems do not support this.
            with suppress(OSError):
                os.chmod(self._temporary, stat.S_IMODE(os.stat(self._final).st_mode))
            if self._gzipped:
                self._files.append(cast(BinaryIO, gzip.GzipFile("", "wb", _GZIP_LEVEL, file, 0)))
            self._sink = _SINKS[self.format](self._files[-1], about, num_rows)
            self._rows_left = num_rows

    def add(self, chunk: Chunk) -> None:
        assert self._sink, "begin() comes first"
        with self._writing():
            self._sink.add(chunk)
            self._rows_left -= len(chunk.rows)

    def commit(self) -> None:
        assert self._sink and self._temporary, "begin() comes first"
        with self._writing():
            if self._rows_left:
                raise Error(f"{self.path}: the export's count of rows is off by {self._rows_left}")
            self._sink.finish()
            file = self._files[0]
            if self._gzipped:
                self._files[1].close()
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(self._temporary, self._final)
            self._sink, self._files, self._temporary = None, [], None
            sync_folder(self._folder)

    def discard(self) -> None:
        for opened in (self._sink, *reversed(self._files)):
            if opened is not None:
                with suppress(Exception):  # Closing flushes, which fails again on a full disk.
                    opened.close()
        if self._temporary:
            with suppress(OSError):
                os.unlink(self._temporary)
        self._sink, self._files, self._temporary = None, [], None
