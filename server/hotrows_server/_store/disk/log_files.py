"""This module creates log files, and reads what native/executor/write_log.cpp appended to them."""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hotrows_server._native import crc32c
from hotrows_server._store.disk.directory import Lease
from hotrows_server._store.disk.manifest import DataFile

_FILE_MAGIC, _IDENTITY_BYTES = b"HRL2", 16
_SYNCED_LENGTH = struct.Struct("<QI4x")
FILE_HEADER_BYTES = _IDENTITY_BYTES + 2 * _SYNCED_LENGTH.size
_MAGIC = b"HRW1"
_HEADER = struct.Struct("<4sIQQQQII")
_CHECKED_FROM = 8
_SECTOR = 512


def log_format(log: DataFile) -> int:
    """Return a log's format, according to the manifest.

    The file cannot be trusted for this, since a log that was truncated to nothing would pass for
    format 1.
    """
    return 2 if "identity" in log.checksums else 1


def first_record_offset(log: DataFile) -> int:
    return 0 if log_format(log) == 1 else FILE_HEADER_BYTES


def _length_checksum(length: int) -> int:
    return crc32c(length.to_bytes(8, "little"))


def new_log(lease: Lease) -> DataFile:
    name, directory = lease.name(".log"), lease.directory
    identity = _FILE_MAGIC + os.urandom(_IDENTITY_BYTES - len(_FILE_MAGIC))
    length = _SYNCED_LENGTH.pack(FILE_HEADER_BYTES, _length_checksum(FILE_HEADER_BYTES))
    with (
        directory.operation("start a log"),
        directory.creating(name) as fd,
        open(fd, "wb", closefd=False) as file,
    ):
        file.write(identity + 2 * length)
    return DataFile(name, checksums={"identity": crc32c(identity)})


def _synced_length(fd: int, log: DataFile) -> int | None:
    """Return the synced length in a log's header, or None for a damaged or another log's header."""
    if log_format(log) == 1:
        return 0
    header = os.pread(fd, FILE_HEADER_BYTES, 0)
    identity, copies = header[:_IDENTITY_BYTES], header[_IDENTITY_BYTES:]
    if len(header) < FILE_HEADER_BYTES or crc32c(identity) != log.checksums["identity"]:
        return None
    lengths = _SYNCED_LENGTH.iter_unpack(copies)
    return max((n for n, checksum in lengths if checksum == _length_checksum(n)), default=None)


class _RecordHeader(NamedTuple):
    """A `_RecordHeader` is the fixed part that precedes each write's request in the log."""

    magic: bytes
    checksum: int
    offset: int
    synced: int
    version: int
    request_bytes: int
    request_checksum: int
    blank_sectors: int

    @property
    def end(self) -> int:
        return self.offset + _HEADER.size + self.request_bytes


def _header(data: bytes, offset: int) -> _RecordHeader | None:
    """Return the record header in these bytes if it is valid. The magic is not checked."""
    if len(data) < _HEADER.size:
        return None
    header = _RecordHeader._make(_HEADER.unpack(data))
    valid = header.offset == offset and header.checksum == crc32c(data[_CHECKED_FROM:])
    return header if valid else None


def _count_blank(data: mmap.mmap, start: int, stop: int) -> int:
    """Count the sectors in which all the bytes from `start` to `stop` are zero."""
    sectors = range(start // _SECTOR * _SECTOR, stop, _SECTOR)
    parts = (data[max(at, start) : min(at + _SECTOR, stop)] for at in sectors)
    return sum(part.count(0) == len(part) for part in parts)


class LogReader:
    """A `LogReader` reads a log's records, and distinguishes a torn last write from damage."""

    def __init__(self, fd: int, log: DataFile) -> None:
        self._fd, self._listed_size = fd, log.size
        synced = _synced_length(fd, log)
        self._has_header = synced is not None
        self.size = os.fstat(fd).st_size
        # `end` is where the records read so far end, and `synced` is the length that is known to
        # have reached the disk.
        self.end = first_record_offset(log) if self._has_header else 0
        self.synced = synced or 0

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Yield each version and its WriteRequest, up to the first incomplete or invalid record."""
        if not self._has_header:
            return
        os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        with open(self._fd, "rb", 1 << 16, closefd=False) as file:
            file.seek(self.end)
            while header := _header(file.read(_HEADER.size), self.end):
                request = file.read(header.request_bytes) if header.end <= self.size else None
                if request is None or header.magic != _MAGIC:
                    return
                if crc32c(request) != header.request_checksum:
                    return
                self.end, self.synced = header.end, max(self.synced, header.synced)
                yield header.version, request

    def damage(self) -> str | None:
        """Describe what is wrong at `end`, or return None if a crash can explain the log's state.

        Call this after reading all of `records`.
        """
        if not self._has_header:
            return "its header is cut short or wrong, or is that of another log"
        required = self.synced if self._listed_size is None else self._listed_size
        if self.size < required:
            return (
                f"it has {self.size:,} bytes, but {required:,} had been synced, so the writes "
                f"from offset {self.end} on are missing"
            )
        if self._listed_size is None:
            valid = self.end >= required and (self.end == self.size or self._is_torn())
        else:
            valid = self.end == self.size == required
        return None if valid else f"the record at offset {self.end} fails its checksum"

    def _is_torn(self) -> bool:
        """Return whether a kill or a power cut can explain the bytes after `end`.

        A crash preserves all that was synced, and leaves the rest truncated or with sectors of
        zeros. It does not flip individual bits.
        """
        with mmap.mmap(self._fd, self.size, prot=mmap.PROT_READ) as data:
            later = list(self._headers_after(data))
            if any(header.synced > self.end for header in later):
                return False
            header_bytes = data[self.end : self.end + _HEADER.size]
            header = _header(header_bytes, self.end)
            if header is None and not later and not header_bytes.startswith(_MAGIC):
                return True  # No record was ever here.
            stop = header.end if header else self.end + _HEADER.size
            if stop > self.size:
                return True
            # The header's last field may be zero anyway, so this looks on to the end of the sector.
            if header is None:
                return _count_blank(data, self.end, min(stop + -stop % _SECTOR, self.size)) > 0
            # No checksum covers the magic, so a header is still valid if a lost sector held only
            # its magic.
            if _count_blank(data, self.end, self.end + -self.end % _SECTOR):
                return True
            return _count_blank(data, self.end + _HEADER.size, stop) > header.blank_sectors

    def _headers_after(self, data: mmap.mmap) -> Iterator[_RecordHeader]:
        at = self.end + 1
        while (at := data.find(_MAGIC, at)) >= 0:
            if header := _header(data[at : at + _HEADER.size], at):
                yield header
            at = header.end if header else at + 1
