"""This module carries the write ids that callers named from the old shards to the new ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows_server._native import MAX_WRITE_IDS

# docs/storage.md describes these records, and native/executor/write_dedup.cpp makes them.
_RECORD = np.dtype(
    [("hash", "<u8"), ("version", "<u8"), ("more_hash", "<u4"), ("digest", "<u8"), ("age", "<u4")]
)
_KIND_SHIFT = np.uint64(62)
_GENERATED, _NAMED, _UNCERTAIN = np.uint64(1), np.uint64(2), np.uint64(3)


def _marked_uncertain(records: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[Any]:
    records["digest"][where] = _UNCERTAIN << _KIND_SHIFT
    return records


class NamedWriteIds:
    """A `NamedWriteIds` merges the old shards' records of named write ids.

    A named write's digest covers the whole write before it was split, so it is valid for any number
    of shards. An id is marked as uncertain unless every old shard has it with the same such digest.
    A repeat of its write is then neither applied nor acknowledged.
    """

    def __init__(self) -> None:
        self._records: NDArray[Any] | None = None

    def add_shard(self, saved: NDArray[np.uint8]) -> None:
        """Merge one shard's records. Add shard 0 first, since its versions are the ones kept."""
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
        self._records = new[np.argsort(new["version"], kind="stable")[-MAX_WRITE_IDS:]]

    def saved(self) -> NDArray[np.uint8]:
        assert self._records is not None
        return self._records.view(np.uint8)
