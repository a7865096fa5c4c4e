"""This module reads and writes the file of the manifest.

The file's first line is a whole manifest. A small manifest is replaced at each change. With
thousands of tables that would write megabytes each time, so a large one gets a line for each
change instead, until those lines have cost as much as a replacement. docs/storage.md describes the
format.
"""

import errno
import json
import os
import re
from typing import Any

from hotrows_server._native import crc32c
from hotrows_server._store.disk.file_watch import FileWatch
from hotrows_server._store.disk.manifest import Difference, Manifest
from hotrows_server._store.disk.permissions import open_private

MANIFEST, NEXT_MANIFEST = "manifest.json", "manifest.json.new"
# The two formats differ only in that lines may be appended to the second.
_ONE_LINE_FORMAT, FORMAT = 2, 3
_MIN_APPENDED_TO_BYTES = 32 << 10
_BLOCK_BYTES = 4096  # Even the smallest file takes this much of the disk.
_BEFORE_LENGTH = b'{"format": %d, "length": "' % FORMAT
# The backup script finds the files to copy with the same pattern.
_LISTED_FILE = re.compile(rb'"([^"]+)", "size"')


class NewerFormat(ValueError):
    """A `NewerFormat` error means that a later version of hotrows wrote the manifest."""


def _encode_length(length: int) -> bytes:
    digits = b"%012d" % length
    return b"%b %08x" % (digits, crc32c(digits))


def _decode_length(text: str) -> int:
    """Return the synced length, or 0 if a crash or a copy has caught it half written."""
    return length if _encode_length(length := int(text[:12])) == text.encode() else 0


# The first line's checksum starts here, because the length is overwritten.
_AFTER_LENGTH = len(_BEFORE_LENGTH + _encode_length(0))


def _with_checksum(start: bytes) -> bytes:
    return b'%b, "checksum": %d}\n' % (start, crc32c(start))


def _is_intact(line: bytes) -> bool:
    return line == _with_checksum(line.rpartition(b', "checksum": ')[0])


def _encode_first_line(members: bytes) -> bytes:
    if len(members) < _MIN_APPENDED_TO_BYTES:
        return _with_checksum(b'{"format": %d, %b' % (_ONE_LINE_FORMAT, members))
    rest = _with_checksum(b'", ' + members)
    return _BEFORE_LENGTH + _encode_length(_AFTER_LENGTH + len(rest)) + rest


def _apply_lines(fields: Any, data: bytes, at: int, synced: int) -> int:
    """Update the fields with the lines from offset `at` on, and return where they end."""
    while _is_intact(line := data[at : data.find(b"\n", at) + 1]):
        changed = json.loads(line)
        fields["tables"] |= changed.pop("tables", {})
        fields |= changed
        at += len(line)
    if len(data) < synced:
        raise ValueError(f"it has {len(data):,} bytes, but {synced:,} had been synced")
    # A crash can tear only the last line, because each is synced before the next is written.
    if at < synced or b"\n" in data[at:-1]:
        raise ValueError(f"the line at offset {at} fails its checksum")
    fields["tables"] = {name: saved for name, saved in fields["tables"].items() if saved}
    return at


def _write_all(fd: int, data: bytes, at: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], at + done)


class ManifestFile:
    """A `ManifestFile` reads, replaces and appends to the manifest's file, one call at a time.

    A change takes two calls: `replace` or `append`, and then `sync`. If the first call raises, a
    restart finds the old manifest. If `sync` raises, it may find either.
    """

    def __init__(self, directory: int, watch: FileWatch) -> None:
        self._directory, self._watch = directory, watch
        self.has_appended_lines = False
        self._end = 0  # This is where the last intact line ends.
        self._unsynced = b""  # These are the lines after the synced length.
        # These are the bytes that appended lines and the files that they make unused may still
        # take. It is 0 after a restart or a failure, when the end of the file may be torn.
        self._allowance = self._allowance_once_synced = 0

    def _open(self, name: str, flags: int, mode: str) -> Any:
        return open(open_private(name, flags, dir_fd=self._directory), mode, buffering=0)

    def read(self) -> tuple[Manifest, int, dict[str, int | None]]:
        """Return the manifest, its format, and the files to keep with their sizes.

        Raise ValueError if the file is damaged.
        """
        with self._open(MANIFEST, os.O_RDONLY, "rb") as file:
            data = file.readall()
        first = data[: data.find(b"\n") + 1 or None]
        try:
            fields = json.loads(first)
            if (version := fields.pop("format")) > FORMAT:
                raise NewerFormat(f"is of format {version}, and this hotrows reads up to {FORMAT}")
            if not _is_intact(first[_AFTER_LENGTH:] if version == FORMAT else data):
                raise ValueError("its checksum is wrong")
            self._end = len(first)
            if version == FORMAT:
                synced = max(self._end, _decode_length(fields.pop("length")))
                self._end = _apply_lines(fields, data, self._end, synced)
                self._unsynced = data[synced : self._end]
            del fields["checksum"]
            manifest = Manifest.from_json(fields)
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"it is no manifest of hotrows: {error!r:.80}") from None
        self.has_appended_lines = len(data) > len(first)
        listed = dict.fromkeys(name.decode() for name in _LISTED_FILE.findall(data, 0, self._end))
        return manifest, version, listed | sizes_of_files(manifest) | {MANIFEST: len(data)}

    def replace(self, manifest: Manifest) -> None:
        self._allowance = 0
        members = manifest.encode()
        line = _encode_first_line(members)
        with self._open(NEXT_MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "wb") as file:
            _write_all(file.fileno(), line, 0)
            os.fsync(file.fileno())
        with self._watch.lock:
            directory = self._directory
            os.replace(NEXT_MANIFEST, MANIFEST, src_dir_fd=directory, dst_dir_fd=directory)
            self._watch.replaced(MANIFEST, len(line))
        self._end, self._unsynced, self.has_appended_lines = len(line), b"", False
        self._allowance_once_synced = len(line) if len(members) >= _MIN_APPENDED_TO_BYTES else 0

    def append(self, difference: Difference) -> bool:
        """Append a line, or return False if the manifest should be replaced instead."""
        if not (self._allowance and difference.fields):
            return False
        line = self._encode_line(difference)
        left = self._allowance - len(line) - self._bytes_made_unused(difference)
        self._allowance = 0
        if left < 0 or not self._is_safe_to_change():
            return False
        self.has_appended_lines = True
        self._write(line, self._end)
        self._end, self._unsynced, self._allowance_once_synced = self._end + len(line), line, left
        return True

    @staticmethod
    def _encode_line(difference: Difference) -> bytes:
        # The backup script fails if it finds a file twice, so a file that an earlier line lists
        # is written without the space that the script's pattern has.
        def hide_if_repeated(match: re.Match[bytes]) -> bytes:
            repeated = match[1].decode() in difference.old_files
            return match[0].replace(b" ", b"") if repeated else match[0]

        return _with_checksum(b"{" + _LISTED_FILE.sub(hide_if_repeated, difference.encode()))

    def _bytes_made_unused(self, difference: Difference) -> int:
        """Count the files that stay only because an earlier line lists them for a backup."""
        unused = difference.old_files.keys() - difference.new_files.keys()
        return sum(max(size, _BLOCK_BYTES) for size in self._watch.current_sizes(unused))

    def _is_safe_to_change(self) -> bool:
        """Return whether no file is lost, and the manifest is not shared with a backup."""
        if self._watch.lost or not self._watch.is_unchanged(MANIFEST):
            return False
        return os.stat(MANIFEST, dir_fd=self._directory).st_nlink == 1

    def _write(self, data: bytes, at: int) -> None:
        """Write to the file in place, without the watch taking that for damage."""
        with self._watch.lock, self._open(MANIFEST, os.O_WRONLY, "wb") as file:
            # Damage that another program has done since the last write must still be found.
            intact = self._watch.is_unchanged(MANIFEST)
            try:
                _write_all(file.fileno(), data, at)
            finally:
                if intact:
                    self._watch.changed(MANIFEST, os.fstat(file.fileno()).st_size)

    def _sync_file(self) -> None:
        with self._open(MANIFEST, os.O_WRONLY, "wb") as file:
            os.fsync(file.fileno())

    def sync(self) -> None:
        """Make the last `replace` or `append` durable."""
        if self._unsynced:
            # The length may count a line only once the line is on disk. From then on, a restart
            # can tell the loss of that line from a crash.
            self._sync_file()
            self._write(_encode_length(self._end), len(_BEFORE_LENGTH))
            self._sync_file()
            self._unsynced = b""
        else:
            os.fsync(self._directory)
        self._allowance = self._allowance_once_synced

    def sync_after_restart(self) -> None:
        """Sync any line that `read` found after the synced length.

        The line is written again first, since Linux never retries a page after a failed sync.
        """
        if not self._unsynced:
            return
        try:
            self._write(self._unsynced, self._end - len(self._unsynced))
            self.sync()
        except OSError as error:
            # On some file systems overwriting takes space, and a server must start on a full disk.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._sync_file()


def sizes_of_files(manifest: Manifest) -> dict[str, int | None]:
    return {file.name: file.size for file in manifest.files()}
