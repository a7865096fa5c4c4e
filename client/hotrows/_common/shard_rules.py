"""This module has the sharding rules and constants that the SDK and the server share.

It assigns keys to shards, creates tickets and switch ids, and formats messages about shards. The
engine's shard.h assigns keys by the same rules, which are part of the disk format.
"""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import UINT64
from hotrows._common.strings import Strings

MAX_SHARDS = 256  # A shard index then fits in one byte, which NumPy sorts in a single pass.
# This starts the generated name of a cluster that its operator did not name.
AUTO_CLUSTER_PREFIX = "auto-"
WHY_NO_MODELS = (
    "compute and models need their rows on one GPU, and these tables are split over shards; read "
    "the rows, and pass them as arrays to a server that is no shard"
)

_SHIFTS = tuple(np.array(bits, UINT64) for bits in (30, 27, 32))
_FACTORS = np.array(0xBF58476D1CE4E5B9, UINT64), np.array(0x94D049BB133111EB, UINT64)


def hashes(texts: list[bytes]) -> NDArray[np.uint64]:
    """Return the 64-bit hashes that represent string keys."""
    from xxhash import xxh3_64_intdigest  # Imported late to keep `import hotrows` fast.

    return np.fromiter(map(xxh3_64_intdigest, texts), UINT64, len(texts))


def owners_of(keys: NDArray[Any] | Strings, count: int, *, dense: bool) -> NDArray[np.uint8]:
    """Return a flat array with the shard index of each 64-bit or string key."""
    bits = hashes(keys.encoded()) if isinstance(keys, Strings) else keys.reshape(-1).view(UINT64)
    if dense:
        if count & count - 1 == 0:
            return (bits & count - 1).astype(np.uint8)
        # NumPy's division by a scalar is several times as fast as its remainder.
        return (bits - bits // count * count).astype(np.uint8)
    # Apply SplitMix64's finaliser, and scale the upper 32 bits to the number of shards.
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
    """Return the random secret of a switch. Knowing it proves that shard 0 has committed."""
    return os.urandom(16)


def switch_id(ticket: bytes) -> int:
    """Return a switch's id, which is a hash of its ticket and so does not reveal the ticket."""
    return int.from_bytes(hashlib.sha256(ticket).digest()[:8], "little")


def format_shards(indexes: Iterable[int]) -> str:
    *most, last = [str(index) for index in sorted(indexes)] or [""]
    if not last:
        return "no shard"
    return f"shards {', '.join(most)} and {last}" if most else f"shard {last}"
