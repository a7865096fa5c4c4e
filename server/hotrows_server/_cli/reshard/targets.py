"""This module prepares and finishes the new directories of a reshard.

No server can open any of them until all are complete. Each gets a receipt file, which makes it safe
to run a finished reshard again.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hotrows import Conflict
from hotrows._common.files import sync_folder
from hotrows_server._cli.reshard.sources import manifest_of
from hotrows_server._store.disk.directory import (
    LOCK,
    RESHARD_RECEIPT,
    RESHARD_SCRATCH,
    Directory,
)
from hotrows_server._store.disk.manifest import FILE_NAME
from hotrows_server._store.disk.manifest_file import MANIFEST
from hotrows_server._store.disk.permissions import make_private_directory


class ReshardResult(NamedTuple):
    """A `ReshardResult` gives the new cluster's name and the number of rows copied."""

    cluster: str | None
    rows: dict[str, list[int]]
    """For each table, this lists the number of rows on each new shard."""


def fingerprint(sources: Sequence[Directory], count: int, cluster: str | None) -> str:
    """Identify a reshard by its arguments and by the state of its sources."""
    digest = hashlib.sha256(json.dumps([count, cluster]).encode())
    for source in sources:
        digest.update(source.read(MANIFEST))
        # Writes do not change the manifest, so the sizes of the logs are included too.
        for log in manifest_of(source).logs:
            digest.update(b"%d," % (source.path / log.name).stat().st_size)
    return digest.hexdigest()


def _clear(path: Path) -> None:
    """Remove what a reshard wrote, apart from the empty scratch folder that keeps servers out."""
    for each in path.iterdir():
        if each.name in (MANIFEST, RESHARD_RECEIPT) or FILE_NAME.fullmatch(each.name):
            each.unlink()
    for each in (path / RESHARD_SCRATCH).iterdir():
        each.unlink()


def require_unused(path: str) -> None:
    """Accept an empty directory, or one that an unfinished reshard has kept servers out of."""
    folder = Path(os.path.expanduser(path))
    with contextlib.suppress(OSError, ValueError):  # Opening it will name the cause.
        names = set(os.listdir(folder)) - {"lost+found", LOCK}
        if names and (RESHARD_SCRATCH not in names or (folder / RESHARD_SCRATCH).is_symlink()):
            why = "is not empty"
            if RESHARD_RECEIPT in names:
                why += ": it is from another reshard, or the old shards have been served since"
            raise Conflict(f"{path!a} {why}; give a new directory for each new shard")


@contextlib.contextmanager
def new_directory(path: str) -> Iterator[Directory]:
    """Empty and yield a directory that `require_unused` has accepted."""
    with contextlib.closing(Directory(path, reshard_target=True)) as directory:
        directory.make_private()
        make_private_directory(directory.path / RESHARD_SCRATCH)
        _clear(directory.path)
        try:
            yield directory
        except BaseException:
            with contextlib.suppress(OSError):
                _clear(directory.path)
            raise


def write_receipts(targets: Sequence[Directory], reshard: str, result: ReshardResult) -> None:
    """Write each directory's receipt. Every directory must have its manifest by now."""
    # Two runs of one reshard give their tables different stamps, and so must not be mixed.
    receipt = {"reshard": reshard, "run": os.urandom(8).hex(), "outcome": result._asdict()}
    for index, target in enumerate(targets):
        with target.creating(RESHARD_RECEIPT) as fd, open(fd, "w", closefd=False) as file:
            json.dump(receipt | {"index": index}, file)


def earlier_result(paths: Sequence[str], reshard: str) -> ReshardResult | None:
    """Return the result if a single run of the same reshard has filled all these directories."""
    folders = [Path(os.path.expanduser(path)) for path in paths]
    try:
        receipts = [json.loads((folder / RESHARD_RECEIPT).read_bytes()) for folder in folders]
    except (OSError, ValueError):
        return None
    expected = [receipts[0] | {"reshard": reshard, "index": index} for index in range(len(paths))]
    if receipts != expected or not all((folder / MANIFEST).exists() for folder in folders):
        return None
    return ReshardResult(**receipts[0]["outcome"])


def open_to_servers(paths: Sequence[str]) -> None:
    """Remove the scratch folders, whose presence keeps servers from opening the directories."""
    for path in (Path(os.path.expanduser(each)) for each in paths):
        if (path / RESHARD_SCRATCH).exists():
            shutil.rmtree(path / RESHARD_SCRATCH)
            sync_folder(path)
