"""Carries the write ids that callers have named from the old shards to the new ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows_server._native import MOST_WRITE_IDS

# docs/storage.md describes these records, and native/core/ledger.cpp makes them.
_RECORD = np.dtype(
    [("hash", "<u8"), ("version", "<u8"), ("more_hash", "<u4"), ("digest", "<u8"), ("age", "<u4")]
)
_KIND_SHIFT = np.uint64(62)
_GENERATED, _NAMED, _UNCERTAIN = np.uint64(1), np.uint64(2), np.uint64(3)


def _marked_uncertain(records: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    records["digest"][where] = _UNCERTAIN << _KIND_SHIFT
    return records


class NamedWriteIds:
    """The digest of a named write is that of the whole, so it holds for any number of shards.

    An id is marked as uncertain unless every old shard has it with one such digest. A repeat of
    its write is then neither applied nor acknowledged.
    """

    def __init__(self) -> None:
        self._records: NDArray[Any] | None = None

    def add_shard(self, saved: NDArray[np.uint8]) -> None:
        """Take the old shards in order, since the versions that count are those of shard 0."""
        new = saved.view(_RECORD)
        new = new[new["digest"] >> _KIND_SHIFT != _GENERATED]
        new = _marked_uncertain(new, new["digest"] >> _KIND_SHIFT != _NAMED)
        if (known := self._records) is not None:
            _, here, there = np.intersect1d(known["hash"], new["hash"], return_indices=True)
            differs = np.ones(len(known), np.bool_)
            differs[here] = known["digest"][here] != new["digest"][there]
            extra = np.delete(new, there)
            extra = _marked_uncertain(extra, np.ones(len(extra), np.bool_))
            new = np.concatenate([_marked_uncertain(known, differs), extra])
        self._records = new[np.argsort(new["version"], kind="stable")[-MOST_WRITE_IDS:]]

    def saved(self) -> NDArray[np.uint8]:
        assert self._records is not None
        return self._records.view(np.uint8)
