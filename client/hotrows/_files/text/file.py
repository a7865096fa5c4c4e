"""This module decompresses and decodes a text file, and yields blocks of whole lines in UTF-8."""

import codecs
import gzip
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from hotrows._common.errors import InvalidRequest
from hotrows._common.files import file_error
from hotrows._common.formatting import brief
from hotrows._files.source import CHUNK_BYTES

BLOCK_BYTES = CHUNK_BYTES
MAX_LINE_BYTES = 4 << 20  # This allows 256 bytes per value at the largest dim.
_HEAD_BYTES = 1 << 16

# The order matters, because the little-endian byte order mark of UTF-32 starts with that of UTF-16.
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BOMS_BEFORE_LINES = re.compile(rb"(?m)^(?:\xef\xbb\xbf)+")
# These patterns recognise a table: by a count line, an export's header, or a line that ends with a
# number.
_COUNT_OR_EXPORT = re.compile(r"[0-9]+ +[0-9]+ *\r?\n|hotrows_\w+_key")
_LAST_NUMBER = re.compile(r"""(?<![^\s,;|"])[-+]?[0-9][-+.0-9eE]{0,40}[\]})" \t,;]{0,9}[\r\n]""")


class TextFile:
    """A `TextFile` is a possibly gzipped file with a known encoding.

    It keeps the start of the file for format detection.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.name = str(path)
        try:
            self.size = path.stat().st_size
            if not path.is_file():
                raise self.error("not a regular file; text is read twice, so it cannot be piped")
            with path.open("rb") as file:
                self.gzipped = file.read(2) == b"\x1f\x8b"
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        with closing(self.read(_HEAD_BYTES)) as reads:
            head = next(reads, b"")
        self._bom = next((mark for mark in _BOMS if head.startswith(mark)), b"")
        self.head = head[len(self._bom) :]
        self.encoding = self._encoding(encoding)
        # When files with byte order marks are concatenated, each leaves its mark at the start of a
        # line.
        self.drops_boms = bool(self._bom) or (
            encoding is not None and codecs.lookup(encoding).name == "utf-8-sig"
        )
        self.head_text = self.head.decode(self.encoding, "replace")
        # Older versions of Excel for the Mac end lines with CR alone.
        self._only_cr = "\r" in self.head_text[:-1] and "\n" not in self.head_text

    def _encoding(self, given: str | None) -> str:
        marked = _BOMS.get(self._bom)
        if given is None:
            return marked or "utf-8"
        try:
            b"1 2 ".decode(given, "replace")
        except (LookupError, TypeError, ValueError):
            raise self.error(f"encoding={brief(given)} is not a text encoding") from None
        name = codecs.lookup(given).name.removesuffix("-sig")
        if marked and not marked.startswith(name):
            raise self.error(f"its byte order mark says {marked}, not encoding={brief(given)}")
        if not marked and name in ("utf-16", "utf-32"):
            raise self.error(f"it has no byte order mark; pass encoding='{name}-le' or '-be'")
        return marked or name

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def details(self) -> dict[str, str]:
        return {"encoding": self.encoding} | ({"compression": "gzip"} if self.gzipped else {})

    @property
    def looks_like_table(self) -> bool:
        """Return whether the file looks like a text table.

        This distinguishes a text file with another format's extension from a damaged file of that
        format.
        """
        if _COUNT_OR_EXPORT.match(self.head_text):
            return True
        return "\0" not in self.head_text and bool(_LAST_NUMBER.search(self.head_text + "\n"))

    def error(self, cause: str, line: int | None = None) -> InvalidRequest:
        return file_error(self.name, f"line {line}: {cause}" if line else cause)

    def read(self, size: int | None = None) -> Generator[bytes, None, None]:
        try:
            with gzip.open(self.path) if self.gzipped else self.path.open("rb") as file:
                while data := file.read(size or BLOCK_BYTES):
                    yield data
        except EOFError:
            raise self.error("the gzip data is truncated") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(f"the gzip data is damaged: {error}") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None

    def blocks(self) -> Iterator[bytes]:
        """Yield blocks of valid UTF-8 that each end with a line feed, or raise `BadLineError`."""
        rest = b""
        for data in self._utf8():
            if self._only_cr:
                data = data.replace(b"\r", b"\n")
            if end := data.rfind(b"\n") + 1:
                yield self._without_boms(b"".join((rest, memoryview(data)[:end])))
                rest = b""
            rest += data[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise BadLineError(f"longer than {MAX_LINE_BYTES:,} bytes")
        if rest:
            yield self._without_boms(rest + b"\n")

    def _without_boms(self, lines: bytes) -> bytes:
        # Searching for one byte is far faster than searching for all three.
        if self.drops_boms and codecs.BOM_UTF8[0] in lines:
            return _BOMS_BEFORE_LINES.sub(b"", lines)
        return lines

    def _utf8(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        skip = len(self._bom)
        try:
            for data in self.read():
                data, skip = data[skip:], max(0, skip - len(data))
                plain = self.encoding == "utf-8" and data.isascii() and not decoder.getstate()[0]
                yield data if plain else decoder.decode(data).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeDecodeError as error:
            # Yield the text before the error first, so that the reader reports the right line
            # number.
            yield error.object[: error.start].decode(self.encoding, "replace").encode()
            raise BadLineError(describe_decode_error(error, self.encoding)) from None
        except UnicodeError as error:
            raise BadLineError(f"invalid {self.encoding}: {error}; check encoding=") from None


class BadLineError(Exception):
    """This exception reports a problem in the line that follows the last line yielded."""


def describe_decode_error(error: UnicodeDecodeError, encoding: str, location: str = "") -> str:
    return (
        f"invalid {encoding.upper()}{location} (byte 0x{error.object[error.start]:02X}); "
        "if the file is in another encoding, such as cp1252, pass encoding="
    )
