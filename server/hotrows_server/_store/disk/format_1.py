"""Works out what a manifest of format 1 does not record."""

import dataclasses
from collections.abc import Callable

from hotrows._common.shard_rules import switch_id
from hotrows_server._store.disk.manifest import File, Manifest, Release, Saved


def _table_was_replaced(saved: Saved, release: Release, manifest: Manifest) -> bool:
    if not isinstance(saved.contents, File):  # It was created, and a release only loads tables.
        return True
    for ticket, version in manifest.switched:
        if version == release.version:
            return saved.stamp != switch_id(bytes.fromhex(ticket))
    # A later file is from a load or from a snapshot. It counts as a load's, which loses nothing.
    return saved.version != release.version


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
