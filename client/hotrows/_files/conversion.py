"""This module converts the keys and rows that a file stores to the dtypes of a `Chunk`.

Keys are converted exactly or rejected. Rows in a dtype that no table has are rounded to float32.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import FLOAT32, FLOATS
from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.settings import MAX_DIM, KeyType
from hotrows._common.strings import MAX_KEY_BYTES, key_bytes
from hotrows._files.source import CHUNK_BYTES

_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_ASSUMED_KEY_BYTES = 64  # The assumed size of a key, which bounds the number of strings in a chunk.


class SourceLocator(NamedTuple):
    """A `SourceLocator` maps a row's index to its location in the source, for error messages."""

    start: int
    describe: Callable[[int], str]
    """This function describes a row of the source for an error message."""

    def after(self, rows: int) -> "SourceLocator":
        return SourceLocator(self.start + rows, self.describe)

    def error(self, row: int, problem: str, reason: Reason | None = None) -> InvalidRequest:
        """Return an error about a row, whose description replaces the first {} in `problem`."""
        position = self.start + row
        message = problem.replace("{}", self.describe(position), 1)
        return InvalidRequest(message, reason=reason, position=position)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in FLOATS.values()


def row_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    if not is_float(stored) and stored.kind not in "iu":
        raise InvalidRequest(f"rows must be real numbers, not {stored.name}")
    native = stored if stored.isnative else stored.newbyteorder()
    return native if native in FLOATS.values() else FLOAT32


def describe_values(stored: np.dtype[Any]) -> str:
    kept = row_dtype(stored).name
    return kept if stored.name == kept else f"{stored.name}, rounded to {kept}"


def check_dim(dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise InvalidRequest(f"its rows have {dim:,} values, but dim must be 1 to {MAX_DIM:,}")


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // (row_bytes + _ASSUMED_KEY_BYTES))


def convert_rows(stored: NDArray[Any], locator: SourceLocator) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        rows = stored.astype(row_dtype(stored.dtype), order="C", copy=False)
    if stored.dtype.itemsize > 4 and np.isinf(rows).any():
        for row, column in np.argwhere(np.isinf(rows) & np.isfinite(stored))[:1]:
            raise locator.error(
                int(row),
                f"{{}} has the value {stored[row, column]!s}, which is out of range for float32",
                Reason.VALUE_OUT_OF_RANGE,
            )
    return rows


def key_type_of(what: str, stored: np.dtype[Any], given: KeyType | None = None) -> KeyType:
    """Return the table key type for keys of a stored dtype, unless the user has given one."""
    if given and stored.kind in "iufOSUT":
        return given
    if stored.kind in "iu":
        return "uint64" if stored.name == "uint64" else "int64"
    if stored.kind in "OSUT":
        return "string"
    why = " (floats merge large ids)" if is_float(stored) else ""
    why += "; if they are whole, pass key_type='int64'" if stored.kind == "f" else ""
    raise InvalidRequest(f"keys must be integers or strings, but {what} holds {stored.name}{why}")


def convert_keys(stored: NDArray[Any], key_type: KeyType, locator: SourceLocator) -> NDArray[Any]:
    stored = stored.reshape(-1)
    if stored.dtype.kind == "f":
        stored = _floats_to_integers(stored, locator)
    if stored.dtype.kind in "iu":
        if key_type == "string":
            return stored.astype(str).astype(object)
        return _cast_in_range(stored, key_type, locator)
    texts = _decode_keys(stored, locator)
    if key_type == "string":
        return np.array(texts, dtype=object)
    for row, text in enumerate(texts):
        if not _INTEGER.fullmatch(text):
            raise locator.error(row, f"the key of {{}}, {brief(text)}, is not an integer")
    return _cast_in_range(np.array(list(map(int, texts)), dtype=object), key_type, locator)


def _floats_to_integers(floats: NDArray[Any], locator: SourceLocator) -> NDArray[np.int64]:
    """Convert float keys to int64, and reject any that is not an exactly represented integer."""
    # From this size on, neighbouring integers share a float.
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    for row in np.flatnonzero(~(np.abs(floats) < limit) | (floats != np.trunc(floats)))[:1]:
        raise locator.error(
            int(row),
            f"the key of {{}}, {floats[row]}, is not an integer that {floats.dtype.name} tells "
            "from the next",
        )
    return floats.astype(np.int64)


def _cast_in_range(
    numbers: NDArray[Any], key_type: KeyType, locator: SourceLocator
) -> NDArray[Any]:
    limits = np.iinfo(key_type)
    if len(numbers) and not np.can_cast(numbers.dtype, key_type):
        for row in (int(numbers.argmin()), int(numbers.argmax())):
            if not limits.min <= int(numbers[row]) <= limits.max:
                raise locator.error(
                    row, f"the key of {{}}, {numbers[row]}, does not fit key_type={key_type!r}"
                )
    return numbers.astype(key_type, order="C", copy=False)


def _decode_keys(stored: NDArray[Any], locator: SourceLocator) -> list[str]:
    # NumPy does not validate the code points in a file.
    if stored.dtype.kind == "U" and stored.size:
        points = np.ascontiguousarray(stored).view(f"{stored.dtype.byteorder}u4")
        for row in np.flatnonzero(points.reshape(len(stored), -1).max(1) > 0x10FFFF)[:1]:
            raise locator.error(int(row), "the key of {} is not valid Unicode")
    keys = stored.tolist()
    try:
        texts = list(map(bytes.decode, keys)) if keys and isinstance(keys[0], bytes) else keys
        if max(map(len, map(str.encode, texts)), default=0) <= MAX_KEY_BYTES:
            return list(texts)
    except (TypeError, UnicodeError):
        pass
    return [_decode_key(key, row, locator) for row, key in enumerate(keys)]


def _decode_key(key: Any, row: int, locator: SourceLocator) -> str:
    try:
        text: str = key.decode() if isinstance(key, bytes) else key
        key_bytes("its key", text)
    except UnicodeDecodeError:
        raise locator.error(row, f"the key of {{}}, {brief(key)}, is invalid UTF-8") from None
    except InvalidRequest as error:
        raise locator.error(row, f"{{}}: {error}") from None
    return text
