"""Turns stored keys into those of a Chunk, exactly."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._errors import InvalidRequest, brief
from hotrows._formats.values import Where, is_float
from hotrows._settings import KeyType
from hotrows._strings import MAX_KEY_BYTES, key_bytes

_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")


def key_type_of(what: str, stored: np.dtype[Any], told: KeyType | None = None) -> KeyType:
    if told and stored.kind in "iufOSUT":
        return told
    if stored.kind in "iu":
        return "uint64" if stored.name == "uint64" else "int64"
    if stored.kind in "OSUT":
        return "string"
    why = " (floats merge large ids)" if is_float(stored) else ""
    why += "; if they are whole, pass key_type='int64'" if stored.kind == "f" else ""
    raise InvalidRequest(f"keys must be integers or strings, but {what} holds {stored.name}{why}")


def to_keys(stored: NDArray[Any], key_type: KeyType, where: Where) -> NDArray[Any]:
    stored = stored.reshape(-1)
    if stored.dtype.kind == "f":
        stored = _whole(stored, where)
    if stored.dtype.kind in "iu":
        if key_type == "string":
            return stored.astype(str).astype(object)
        return _fitted(stored, key_type, where)
    texts = _texts(stored, where)
    if key_type == "string":
        return np.array(texts, dtype=object)
    for row, text in enumerate(texts):
        if not _INTEGER.fullmatch(text):
            raise where.refusal(row, f"the key of {{}}, {brief(text)}, is not an integer")
    return _fitted(np.array(list(map(int, texts)), dtype=object), key_type, where)


def _whole(floats: NDArray[Any], where: Where) -> NDArray[np.int64]:
    # From this size on, neighbouring integers share a float.
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    for row in np.flatnonzero(~(np.abs(floats) < limit) | (floats != np.trunc(floats)))[:1]:
        raise where.refusal(
            int(row),
            f"the key of {{}}, {floats[row]}, is not an integer that {floats.dtype.name} tells "
            "from the next",
        )
    return floats.astype(np.int64)


def _fitted(numbers: NDArray[Any], key_type: KeyType, where: Where) -> NDArray[Any]:
    limits = np.iinfo(key_type)
    if len(numbers) and not np.can_cast(numbers.dtype, key_type):
        for row in (int(numbers.argmin()), int(numbers.argmax())):
            if not limits.min <= int(numbers[row]) <= limits.max:
                raise where.refusal(
                    row, f"the key of {{}}, {numbers[row]}, does not fit key_type={key_type!r}"
                )
    return numbers.astype(key_type, order="C", copy=False)


def _texts(stored: NDArray[Any], where: Where) -> list[str]:
    if stored.dtype.kind == "U" and stored.size:  # NumPy trusts a file's code points.
        points = np.ascontiguousarray(stored).view(f"{stored.dtype.byteorder}u4")
        for row in np.flatnonzero(points.reshape(len(stored), -1).max(1) > 0x10FFFF)[:1]:
            raise where.refusal(int(row), "the key of {} is not valid Unicode")
    keys = stored.tolist()
    try:
        texts = list(map(bytes.decode, keys)) if keys and isinstance(keys[0], bytes) else keys
        if max(map(len, map(str.encode, texts)), default=0) <= MAX_KEY_BYTES:
            return list(texts)
    except (TypeError, UnicodeError):
        pass
    return [_text(key, row, where) for row, key in enumerate(keys)]


def _text(key: Any, row: int, where: Where) -> str:
    try:
        text: str = key.decode() if isinstance(key, bytes) else key
        key_bytes("its key", text)
    except UnicodeDecodeError:
        raise where.refusal(row, f"the key of {{}}, {brief(key)}, is invalid UTF-8") from None
    except InvalidRequest as error:
        raise where.refusal(row, f"{{}}: {error}") from None
    return text
