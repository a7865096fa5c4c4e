"""This module splits a source into load messages, and traces server errors back to the source."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.chunks import LoadRows
from hotrows._common.dtypes import FLOATS, float_code
from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.strings import strings
from hotrows._files.load_options import TableSpec
from hotrows._files.source import Source

MESSAGE_BYTES = 2 << 20  # Larger messages would keep the server's reads waiting for the GIL.


def messages(source: Source, table_spec: TableSpec, limit: int) -> Iterator[LoadRows]:
    """Yield the source's rows in messages of about `limit` bytes, capped by MESSAGE_BYTES."""
    limit = min(limit, MESSAGE_BYTES)
    for keys, rows, state in source.chunks():
        if not table_spec.state:
            state = None
        else:
            with np.errstate(over="ignore"):  # The server rejects the resulting infinity.
                rows = rows.astype(FLOATS[float_code(table_spec.settings.dtype)], copy=False)
        row_bytes = 8 + rows[:1].nbytes + (0 if state is None else state[:1].nbytes)
        at, step = 0, max(1, limit // row_bytes)
        while at < len(rows):
            span = slice(at, at + step)
            sent: Any = None if keys is None else keys[span]
            if sent is not None and sent.dtype == object:
                texts = strings(sent)
                if step > 1 and len(texts.fields) > limit:
                    step //= 2
                    continue
                sent = texts
            yield LoadRows(sent, rows[span], None if state is None else state[span])
            at = span.stop


def located(error: InvalidRequest, source: Source, start: int) -> InvalidRequest:
    """Reword the server's error about the rows from `start` on to name their source location."""
    cause = error._problem.removeprefix(f"table '{error.table}': ")
    if error.position is None:
        return error._with(f"{source.name}: {cause}", op=None, source=source.name)
    row = start + error.position
    before, _, after = cause.rpartition(f" at position {error.position}")
    problem = f"{source.name}: {source.describe_row(row)}: {before}{after}"
    return error._with(problem, advice="", op=None, position=row, source=source.name)


def _keys(source: Source, stop: int) -> Iterator[tuple[int, NDArray[Any]]]:
    at = 0
    for chunk in source.chunks():
        if at >= stop or chunk.keys is None:
            return
        yield at, chunk.keys[: stop - at]
        at += len(chunk.keys)


def duplicate(source: Source, start: int, stop: int) -> tuple[str, int | None]:
    """Return a message about the first repeated key from `start` to `stop`, and that key's row.

    This reads the source again, so it is called only after the server has counted a duplicate.
    """
    candidates = np.concatenate(
        [keys[max(0, start - at) :].copy() for at, keys in _keys(source, stop)]
    )
    texts = set(candidates) if candidates.dtype == object else None
    seen: dict[Any, int] = {}
    for at, keys in _keys(source, stop):
        among = np.isin(keys, candidates) if texts is None else [key in texts for key in keys]
        hits = np.flatnonzero(among)
        for row, key in zip((at + hits).tolist(), keys[hits].tolist(), strict=True):
            if (first := seen.setdefault(key, row)) != row:
                locations = f"{source.describe_row(first)} and {source.describe_row(row)}"
                return f"{source.name}: duplicate key {brief(key)}, in {locations}", row
    return f"{source.name}: duplicate keys", None
