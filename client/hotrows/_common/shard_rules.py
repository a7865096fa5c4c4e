"""Which shard holds a key. native/core/shard.h has the same rules, which are part of the format."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import UINT64
from hotrows._common.strings import Strings

MAX_SHARDS = 256  # So that an owner is one byte, which NumPy sorts in a single pass.

_SHIFTS = tuple(np.array(bits, UINT64) for bits in (30, 27, 32))
_FACTORS = np.array(0xBF58476D1CE4E5B9, UINT64), np.array(0x94D049BB133111EB, UINT64)


def hashes(texts: list[bytes]) -> NDArray[np.uint64]:
    """Return the keys that stand for strings."""
    from xxhash import xxh3_64_intdigest  # Here, so that `import hotrows` is quick.

    return np.fromiter(map(xxh3_64_intdigest, texts), UINT64, len(texts))


def owners_of(keys: NDArray[Any] | Strings, count: int, *, dense: bool) -> NDArray[np.uint8]:
    """Return a shard for each 64-bit or string key, flat."""
    bits = hashes(keys.encoded()) if isinstance(keys, Strings) else keys.reshape(-1).view(UINT64)
    if dense:
        if count & count - 1 == 0:
            return (bits & count - 1).astype(np.uint8)
        # NumPy's division by one number is several times as fast as its remainder.
        return (bits - bits // count * count).astype(np.uint8)
    # SplitMix64's finaliser, whose upper half is then scaled to the count.
    mixed = bits >> _SHIFTS[0]
    mixed ^= bits
    mixed *= _FACTORS[0]
    mixed ^= mixed >> _SHIFTS[1]
    mixed *= _FACTORS[1]
    mixed ^= mixed >> 31
    mixed >>= _SHIFTS[2]
    mixed *= count
    mixed >>= _SHIFTS[2]
    return mixed.astype(np.uint8)


def new_ticket() -> bytes:
    return os.urandom(16)


def switch_id(ticket: bytes) -> int:
    return int.from_bytes(hashlib.sha256(ticket).digest()[:8], "little")


WHY_NO_MODELS = (
    "compute and models need their rows on one GPU, and these tables are split over shards; read "
    "the rows, and pass them as arrays to a server that is no shard"
)


AUTO_CLUSTER_PREFIX = "auto-"  # Starts the name of a cluster that its operator did not name.


def format_shards(indexes: Iterable[int]) -> str:
    *most, last = [str(index) for index in sorted(indexes)] or [""]
    if not last:
        return "no shard"
    return f"shards {', '.join(most)} and {last}" if most else f"shard {last}"
