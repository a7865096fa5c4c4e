"""These helpers read and write whole tables through the SDK's binary formats, without a server."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from hotrows import InvalidRequest
from hotrows._common.chunks import Chunk
from hotrows._common.settings import Settings
from hotrows._common.table_file import TableMetadata
from hotrows._files import conversion
from hotrows._files.detect import open_source
from hotrows._files.source import ReadOptions, SourceInfo
from hotrows._files.target import ExportTarget

ROWS = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )


class Table(NamedTuple):
    """A `Table` holds everything that was read from a source."""

    found: SourceInfo
    keys: list | None
    rows: Any
    state: Any


def read(source, **options):
    opened = open_source(source, ReadOptions(**options))
    found, chunks = opened.found, list(opened.chunks())
    for keys, rows, state in chunks:
        assert rows.flags.c_contiguous and rows.flags.writeable and rows.dtype.isnative
        assert rows.shape[1] == found.dim and (state is not None) == found.has_state
        if found.key_type is None:
            assert keys is None
        else:
            assert keys.shape == (len(rows),)
            assert keys.dtype == found.key_type.replace("string", "object")
    rows = np.concatenate(
        [chunk.rows for chunk in chunks] or [np.empty((0, found.dim), found.dtype)]
    )
    assert len(rows) == found.num_rows
    keys = [key for chunk in chunks for key in chunk.keys.tolist()] if found.key_type else None
    state = np.concatenate([c.state for c in chunks]) if found.has_state and chunks else None
    return Table(found, keys, rows, state)


def pairs(source, **options):
    table = read(source, **options)
    return table.keys, table.rows.tolist()


def assert_rejected(source, message, **options):
    with pytest.raises(InvalidRequest, match=message) as caught:
        read(source, **options)
    text = str(caught.value)
    name = str(source) if hasattr(source, "__fspath__") else "the array"
    assert text.startswith(name) and text.count(f"{name}:") <= 1


@contextmanager
def chunks_of(size):
    with mock.patch.object(conversion, "CHUNK_BYTES", size):
        yield


def table_metadata(
    dim=2, num_rows=None, key_type="int64", dtype="float32", optimizer=None, steps=None
):
    table = Settings.checked(
        dim=dim,
        num_rows=num_rows,
        key_type=key_type,
        dtype=dtype,
        placement="device",
        cache_bytes=0,
        init=None,
        optimizer=optimizer,
    )
    return TableMetadata("t", table, steps)


def write(path, described, keys, rows, state=None, *, step=2, format=None):
    if keys is not None:
        keys = np.array(keys, described.settings.key_type.replace("string", "object"))
    target = ExportTarget(path, format, state is not None)
    target.begin(described, len(rows))
    for start in range(0, max(1, len(rows)), step):
        arrays = keys, rows, state
        target.add(Chunk(*(None if a is None else a[start : start + step] for a in arrays)))
    target.commit()
    return path
