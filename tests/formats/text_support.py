"""These helpers load and export text files for the tests."""

import gzip
import io
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from binary_support import table_metadata

from hotrows import InvalidRequest
from hotrows._common.chunks import Chunk
from hotrows._files import text
from hotrows._files.source import ReadOptions
from hotrows._files.text import file


class Loaded(NamedTuple):
    """A `Loaded` holds everything that was read from a text file."""

    source: object
    keys: list | None
    rows: np.ndarray

    @property
    def found(self):
        return self.source.found

    @property
    def content(self):
        return self.found.key_type, self.keys, self.rows.tolist()


def read(path, **options):
    source = text.open_text(path, ReadOptions(**options))
    found, chunks = source.found, list(source.chunks())
    for chunk in chunks:
        assert chunk.rows.dtype == np.float32 and chunk.rows.flags.c_contiguous
        kind = {"string": "object"}.get(found.key_type, found.key_type)
        assert (None if chunk.keys is None else chunk.keys.dtype.name) == kind
    rows = np.concatenate([np.zeros((0, found.dim), "f4")] + [chunk.rows for chunk in chunks])
    assert len(rows) == found.num_rows
    keys = [key for chunk in chunks for key in chunk.keys.tolist()] if found.key_type else None
    return Loaded(source, keys, rows)


def load(folder, content, name="table", **options):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read(path, **options)


def error_message(folder, content, name="table", **options):
    """Return the error message without the file's name, which must be its prefix."""
    with pytest.raises(InvalidRequest) as caught:
        load(folder, content, name, **options)
    start, message = f"{folder / name}: ", str(caught.value)
    assert message.startswith(start) and len(message) < len(start) + 300
    return message.removeprefix(start)


def blocks_of(size):
    return mock.patch.object(file, "BLOCK_BYTES", size)


class Unseekable(io.BytesIO):
    """This in-memory file cannot seek, like a gzip stream that is being written."""

    seek = tell = None


def exported(format, keys, rows, key_type=None, zipped=False):
    """Return a table's file, written in two chunks. With no key type it is dense."""
    num_rows = None if key_type else len(rows)
    table = table_metadata(rows.shape[1], num_rows, key_type or "int64", rows.dtype.name)
    keys = np.array(keys, object if key_type == "string" else key_type) if key_type else None
    out = Unseekable()
    sink = text.SINKS[format](out, table, len(rows))
    for part in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
        sink.add(Chunk(None if keys is None else keys[part], rows[part]))
    sink.finish()
    return gzip.compress(out.getvalue()) if zipped else out.getvalue()
