"""This module has the checks that apply to every source, whatever its format.

A source must agree with the `dim=` and `key_type=` options, and its files must not change during
the load.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import replace

from hotrows._common.chunks import Chunk
from hotrows._common.errors import InvalidRequest
from hotrows._common.files import file_error, reporting_file_errors
from hotrows._files.source import ReadOptions, Source, SourceInfo

_FEW_FILES = 4  # Up to this many files are checked for changes at every chunk.


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class FileChangeDetector:
    """A `FileChangeDetector` raises if a file has changed since it was added to the detector."""

    def __init__(self) -> None:
        self.signatures: dict[str, tuple[int, ...]] = {}

    def add(self, path: str, *, may_be_empty: bool = False) -> None:
        with reporting_file_errors(path):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe could block forever.
                raise InvalidRequest("it is not a regular file; save what it gives to one first")
            if not status.st_size and not may_be_empty:
                raise InvalidRequest("it is empty")
        self.signatures[path] = _signature(status)

    def check(self) -> None:
        for path, signature in self.signatures.items():
            if not os.path.exists(path) or _signature(os.stat(path)) != signature:
                raise file_error(path, "it changed while it was being loaded; load it again")


def _with_updated_metadata(found: SourceInfo) -> SourceInfo:
    """Update the file's metadata to match the keys that are read, as options can override them."""
    if found.about is None:
        return found
    settings = replace(
        found.about.settings,
        key_type=found.key_type or "int64",
        num_rows=None if found.key_type else found.num_rows,
    )
    return replace(found, about=replace(found.about, settings=settings))


class ValidatedSource(Source):
    """A `ValidatedSource` checks a source against the options and detects changes to its files."""

    def __init__(self, source: Source, changes: FileChangeDetector, options: ReadOptions) -> None:
        found = source.found
        if options.dim not in (None, found.dim):
            raise InvalidRequest(f"its rows have {found.dim} values, but dim={options.dim}")
        # A source without keys gives a dense table, whose ids are int64, so that key type is
        # accepted.
        if found.key_type is None and options.key_type not in (None, "int64"):
            raise InvalidRequest(
                f"key_type={options.key_type!r} is for keys, and it has none; give them with keys="
            )
        self._source, self._changes = source, changes
        self.name, self.found = source.name, _with_updated_metadata(found)

    def chunks(self) -> Iterator[Chunk]:
        left = self.found.num_rows
        with reporting_file_errors(self.name):
            self._changes.check()
            try:
                for chunk in self._source.chunks():
                    left -= len(chunk.rows)
                    # Check before yielding the last chunk, because the consumer may never resume
                    # this generator.
                    if left <= 0 or len(self._changes.signatures) <= _FEW_FILES:
                        self._changes.check()
                    yield chunk
            except (InvalidRequest, OSError):
                # If the file was being rewritten, report that instead of the damage.
                self._changes.check()
                raise

    def describe_row(self, row: int) -> str:
        with reporting_file_errors(self.name):
            return self._source.describe_row(row)
