"""String keys, in the form that they travel in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.missing_values import no_array
from hotrows.v1 import hotrows_pb2 as pb

MAX_KEY_BYTES = 1024

# What precedes a string of each length in a Tensor message: the field's tag, and a varint.
_HEADS = [
    b"\x32" + bytes([size] if size < 128 else [size & 127 | 128, size >> 7])
    for size in range(MAX_KEY_BYTES + 1)
]
# From this many keys on, NumPy's fixed cost is less than that of a Python step for each key.
_MANY_KEYS = 100


class Strings(NamedTuple):
    shape: tuple[int, ...]
    fields: bytes
    """The `strings` of a Tensor message."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def encoded(self) -> list[bytes]:
        return [key.encode() for key in pb.Tensor.FromString(self.fields).strings]

    @classmethod
    def of(cls, encoded: list[bytes]) -> "Strings":
        return cls((len(encoded),), b"".join([_HEADS[len(key)] + key for key in encoded]))


def starts_with_string(value: Any) -> bool:
    """Look before NumPy does: it would pad every string to the longest, and drop final NULs."""
    for _ in range(64):  # A list may hold itself.
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T"):
        value = next(np.asarray(value).flat, None)
    return isinstance(value, str)


def key_bytes(what: str, key: object, position: int | None = None) -> bytes:
    if not isinstance(key, str):
        raise InvalidRequest(
            f"ids must be all strings or all integers, but {what} is {brief(key)}",
            position=position,
        )
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{what}, {brief(key)}, is not valid Unicode", position=position
        ) from None
    if len(encoded) > MAX_KEY_BYTES:
        raise InvalidRequest(
            f"{what}, {brief(key)}, takes {len(encoded):,} bytes, "
            f"over the limit of {MAX_KEY_BYTES:,} bytes a key",
            position=position,
        )
    return encoded


def _short_fields(keys: Sequence[str]) -> bytes | None:
    """Encode all keys at once, unless one has a NUL or needs two bytes for its length."""
    # Each key gets a head with a length of zero, and those zeros then show where the keys are.
    head = _HEADS[0].decode()
    fields = bytearray(head + head.join(keys), "utf-8")
    view = np.frombuffer(fields, np.uint8)
    zeros = (view == 0).nonzero()[0]
    if len(zeros) != len(keys):
        return None
    lengths = np.append(zeros[1:], len(fields) + 1) - zeros - len(head)
    if lengths.max() >= 128:
        return None
    view[zeros] = lengths
    return bytes(fields)


def flat_strings(keys: Sequence[Any]) -> Strings | None:
    """Return a flat list of valid keys as Strings, and None if any item is not one."""
    try:
        # A long first key suggests that the attempt would be wasted.
        is_worth_trying = len(keys) >= _MANY_KEYS and len(keys[0]) < 100
        fields = (is_worth_trying and _short_fields(keys)) or b"".join(
            [_HEADS[len(key)] + key for key in map(str.encode, keys)]
        )
    except (TypeError, UnicodeEncodeError, IndexError):
        return None
    return Strings((len(keys),), fields)


def strings(value: Any) -> Strings:
    try:
        keys = np.asarray(value, dtype=object)
    except ValueError as error:
        raise no_array("ids", error) from None
    flat = keys.reshape(-1).tolist()
    encoded = flat_strings(flat) or Strings.of(
        [key_bytes(f"the key at position {at}", key, at) for at, key in enumerate(flat)]
    )
    return Strings(keys.shape, encoded.fields)
