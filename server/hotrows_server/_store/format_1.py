"""Works out what a manifest of format 1 does not record."""

import dataclasses
from collections.abc import Callable

from hotrows._shards.tickets import switch_id
from hotrows_server._store.manifest import File, Manifest, Release, Saved, file_number


def _is_from_last_snapshot(file: File, manifest: Manifest) -> bool:
    """A snapshot names its log first, if it has one, then its tables, and then its ids."""
    if manifest.write_ids is None:  # The last snapshot was a reshard, which writes neither.
        return True
    end = file_number(manifest.write_ids.name)
    logs = (file_number(log.name) for log in manifest.logs)
    return max((log for log in logs if log < end), default=0) < file_number(file.name) < end


def _table_was_replaced(saved: Saved, release: Release, manifest: Manifest) -> bool:
    if not isinstance(saved.contents, File):  # It was created, and a release only loads tables.
        return True
    for ticket, version in manifest.switched:
        if version == release.version:
            return saved.stamp != switch_id(bytes.fromhex(ticket))
    if saved.version == release.version:
        return False
    # Its file is from a later load or a later snapshot. Only the last snapshot can be recognised.
    snapshot_since = manifest.snapshot_time > release.time
    return not (snapshot_since and _is_from_last_snapshot(saved.contents, manifest))


def upgraded(manifest: Manifest, modified_at: Callable[[str], float]) -> Manifest:
    """`modified_at` returns the time at which a file was written, in seconds since 1970."""
    # Format 1 forgot ids of both kinds together.
    manifest = dataclasses.replace(manifest, forgotten_named_age=manifest.forgotten_age)
    return _with_replacements(manifest, modified_at)


def _with_replacements(manifest: Manifest, modified_at: Callable[[str], float]) -> Manifest:
    if not manifest.releases or (release := manifest.releases[0]).rolled_back_at:
        return manifest

    def model_was_replaced(file: File | bytes) -> bool:
        assert isinstance(file, File)
        return manifest.version > release.version and modified_at(file.name) > release.time

    return dataclasses.replace(
        manifest,
        replaced_tables=[
            name
            for name, saved in manifest.tables.items()
            if name in manifest.previous and _table_was_replaced(saved, release, manifest)
        ],
        replaced_models=[
            name
            for name, saved in manifest.models.items()
            if name in manifest.previous_models and model_was_replaced(saved.contents)
        ],
    )
