"""This module defines the manifest, which lists what a data directory holds, and its JSON form.

Every change other than a write is committed by changing the manifest. The field names of
`Manifest`, `DataFile`, `Release`, `StagedSwitch` and `ShardIdentity` are the JSON keys on disk, so
they must not be renamed. docs/storage.md describes the format.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from hotrows._common.settings import Settings
from hotrows._common.shard_rules import switch_id
from hotrows._common.table_file import settings_from_json, settings_to_json
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.shard_identity import ShardIdentity

# The server removes only files whose names match this pattern.
FILE_NAME = re.compile(
    r"([0-9]{12})(\.log|\.discard-from-[0-9]+|\.ids|-[A-Za-z0-9_.-]+\.(?:safetensors|onnx))"
)


def file_number(name: str) -> int:
    return int(FILE_NAME.split(name)[1])


@dataclass(frozen=True)
class DataFile:
    """A `DataFile` is the manifest's record of one file in the data directory."""

    name: str
    size: int | None = None  # None for the log that is being written.
    checksums: Mapping[str, int] = field(default_factory=dict)  # The keys name parts of the file.

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        if not FILE_NAME.fullmatch(fields["name"]):
            raise ValueError(f"it lists a file named {fields['name']!a:.80}")
        return cls(**fields)


@dataclass(frozen=True)
class SavedTable:
    """A `SavedTable` describes a table as it was saved at one version."""

    settings: Settings
    version: int
    # This is None if the table is as it was created, or is live and has no data directory. Without
    # a data directory, a table that is kept for a rollback is a `HostCopy`.
    contents: DataFile | HostCopy | None
    stamp: int = 0
    created_at: int = 0  # The version at which it was created, loaded or restored by a rollback.

    @classmethod
    def of(cls, entry: TableEntry, version: int, contents: DataFile | HostCopy | None) -> Self:
        return cls(entry.settings, version, contents, entry.table.stamp, entry.table.created_at)

    @property
    def json(self) -> dict[str, Any]:
        assert not isinstance(self.contents, HostCopy)
        file = None if self.contents is None else vars(self.contents)
        fields = {
            "settings": settings_to_json(self.settings),
            "version": self.version,
            "made_at": self.created_at,
            "file": file,
        }
        return fields | ({"stamp": self.stamp} if self.stamp else {})

    @cached_property  # This is cached because each new manifest file has all the tables again.
    def text(self) -> str:
        return json.dumps(self.json)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        file = fields["file"] and DataFile.from_json(fields["file"])
        settings = settings_from_json(fields["settings"])
        saved = cls(
            settings, fields["version"], file, fields.get("stamp", 0), fields.get("made_at", 0)
        )
        vars(saved)["text"] = json.dumps(fields)  # This is much faster than encoding the settings.
        return saved


@dataclass(frozen=True)
class SavedModel:
    """A `SavedModel` holds what is needed to build a model again."""

    dtype: str | None  # The dtype that was requested when the model was loaded.
    contents: DataFile | bytes = field(repr=False)  # Bytes if there is no data directory.

    @property
    def json(self) -> dict[str, Any]:
        assert isinstance(self.contents, DataFile)
        return {"dtype": self.dtype, "file": vars(self.contents)}

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        return cls(fields["dtype"], DataFile.from_json(fields["file"]))


@dataclass(frozen=True)
class StagedSwitch:
    """A `StagedSwitch` is a switch that a shard is ready to commit.

    If neither `release` nor `rollback` is set, it is a plain load.
    """

    release: str | None
    rollback: str | None
    tables: Mapping[str, SavedTable]

    @property
    def json(self) -> dict[str, Any]:
        return vars(self) | {"tables": {name: each.json for name, each in self.tables.items()}}

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        tables = {name: SavedTable.from_json(each) for name, each in fields["tables"].items()}
        return cls(fields["release"], fields["rollback"], tables)


class CommittedSwitch(NamedTuple):
    """A `CommittedSwitch` records the ticket of a switch that a shard has committed."""

    ticket: str  # In hexadecimal.
    version: int


# These fields of the manifest map names to objects that have their own JSON form.
_MAPPINGS: dict[str, type[SavedTable | SavedModel | StagedSwitch]] = {
    "staged": StagedSwitch,
    "tables": SavedTable,
    "previous": SavedTable,
    "models": SavedModel,
    "previous_models": SavedModel,
}


@dataclass(frozen=True)
class Release:
    """A `Release` records the name, version and contents of a published release."""

    name: str
    version: int
    time: float
    tables: list[str]
    rolled_back_at: int = 0
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    """A `Manifest` lists the tables, models, logs and releases of a data directory."""

    epoch: int
    version: int = 0
    tables: Mapping[str, SavedTable] = field(default_factory=dict)
    logs: tuple[DataFile, ...] = ()
    snapshot_time: float = 0.0
    write_ids: DataFile | None = None
    forgotten_age: float | None = None
    forgotten_named_age: float | None = None
    releases: tuple[Release, ...] = ()  # The newest first.
    # This is what a rollback of the newest release restores. None marks a table that the release
    # added.
    previous: Mapping[str, SavedTable | None] = field(default_factory=dict)
    models: Mapping[str, SavedModel] = field(default_factory=dict)
    previous_models: Mapping[str, SavedModel | None] = field(default_factory=dict)
    # These are the newest release's names that a later load or creation has reused.
    replaced_tables: Sequence[str] = ()
    replaced_models: Sequence[str] = ()
    # Only a shard's manifest stores these three fields.
    shard: ShardIdentity | None = None
    staged: Mapping[str, StagedSwitch] = field(default_factory=dict)  # By switch id, in decimal.
    switched: tuple[CommittedSwitch, ...] = ()  # The oldest first.

    def files(self, *, live_only: bool = False) -> Iterator[DataFile]:
        """Yield the listed files. `live_only` omits those for rollbacks and staged switches."""
        listed: list[SavedTable | SavedModel | None]
        listed = [*self.tables.values(), *self.models.values()]
        if not live_only:
            listed += (*self.previous.values(), *self.previous_models.values())
            listed += (saved for each in self.staged.values() for saved in each.tables.values())
        for saved in listed:
            if saved is not None and isinstance(saved.contents, DataFile):
                yield saved.contents
        yield from self.logs
        if self.write_ids is not None:
            yield self.write_ids

    def encode(self) -> bytes:
        """Return all the fields as the members of a JSON object, without its braces."""
        unused = ("shard", "staged", "switched") if self.shard is None else ()
        return _encode({key: value for key, value in vars(self).items() if key not in unused})

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        for key, kind in _MAPPINGS.items():
            if key in fields:
                fields[key] = {k: v and kind.from_json(v) for k, v in fields[key].items()}
        fields |= {
            "logs": tuple(map(DataFile.from_json, fields["logs"])),
            "write_ids": fields["write_ids"] and DataFile.from_json(fields["write_ids"]),
            "releases": tuple(Release(**each) for each in fields["releases"]),
        }
        if "shard" in fields:
            fields["shard"] = ShardIdentity(**fields["shard"])
            fields["switched"] = tuple(map(CommittedSwitch._make, fields["switched"]))
        return cls(**fields)


def _encode(fields: Mapping[str, Any]) -> bytes:
    def encode_entry(entry: SavedTable | SavedModel | StagedSwitch | None) -> str:
        return entry.text if isinstance(entry, SavedTable) else json.dumps(entry and entry.json)

    def encode_field(key: str, value: Any) -> str:
        if key not in _MAPPINGS:
            return json.dumps(value, default=vars)
        # Names need no escapes, because the naming rules allow only plain characters.
        members = [f'"{name}": {encode_entry(entry)}' for name, entry in value.items()]
        return f"{{{', '.join(members)}}}"

    return ", ".join(f'"{key}": {encode_field(key, each)}' for key, each in fields.items()).encode()


class Difference:
    """A `Difference` holds the fields in which a manifest differs from the one before it.

    Its `tables` field has only the tables that differ, with None for one that was dropped. The
    caller names the tables that may differ, so that the others need not be examined.
    """

    def __init__(self, old: Manifest, new: Manifest, tables: Iterable[str]) -> None:
        keys = [key for key in vars(new) if key != "tables" and vars(new)[key] != vars(old)[key]]
        before, self.fields = ({key: vars(each)[key] for key in keys} for each in (old, new))
        if names := list(tables):
            before["tables"] = {name: old.tables.get(name) for name in names}
            self.fields["tables"] = {name: new.tables.get(name) for name in names}
        # These are the files that the fields listed before, and those that they list now.
        self.old_files, self.new_files = (
            {file.name: file for file in dataclasses.replace(Manifest(0), **each).files()}
            for each in (before, self.fields)
        )

    def encode(self) -> bytes:
        return _encode(self.fields)


def _table_was_replaced(saved: SavedTable, release: Release, manifest: Manifest) -> bool:
    # It was created empty, and a release only loads tables.
    if not isinstance(saved.contents, DataFile):
        return True
    for ticket, version in manifest.switched:
        if version == release.version:
            return saved.stamp != switch_id(bytes.fromhex(ticket))
    # A later file is from a load or from a snapshot. It counts as a load's, which is safe: the
    # worst result is that a rollback has to be forced.
    return saved.version != release.version


def upgrade_format_1(manifest: Manifest, modified_at: Callable[[str], float]) -> Manifest:
    """Return a format 1 manifest with the fields that only format 2 records filled in.

    `modified_at` returns the time at which a file was written, in seconds since 1970.
    """
    # Format 1 had one age limit for both generated and named write ids.
    manifest = dataclasses.replace(manifest, forgotten_named_age=manifest.forgotten_age)
    if not manifest.releases or (release := manifest.releases[0]).rolled_back_at:
        return manifest

    def model_was_replaced(file: DataFile | bytes) -> bool:
        assert isinstance(file, DataFile)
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
