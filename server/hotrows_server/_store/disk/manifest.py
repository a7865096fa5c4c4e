"""What a data directory holds. Replacing its manifest is what makes any change but a write."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from hotrows._common.settings import Settings
from hotrows._common.shard_rules import switch_id
from hotrows._common.table_file import settings_from_json, settings_to_json
from hotrows_server import _native
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.host_copy import HostCopy
from hotrows_server._store.shard_identity import ShardIdentity

FORMAT = 2
# The server removes no file whose name is not like these.
FILE_NAME = re.compile(
    r"([0-9]{12})(\.log|\.discard-from-[0-9]+|\.ids|-[A-Za-z0-9_.-]+\.(?:safetensors|onnx))"
)


def file_number(name: str) -> int:
    return int(FILE_NAME.split(name)[1])


class NewerFormat(ValueError):
    pass


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int | None = None  # None for the log that is being written.
    checksums: Mapping[str, int] = field(default_factory=dict)  # By part.

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        if not FILE_NAME.fullmatch(fields["name"]):
            raise ValueError(f"it lists a file named {fields['name']!a:.80}")
        return cls(**fields)


@dataclass(frozen=True)
class SavedTable:
    """A table as of a version."""

    settings: Settings
    version: int
    contents: DataFile | HostCopy | None  # None if it is as it was created. An Image is on no disk.
    stamp: int = 0
    made_at: int = 0  # The version at which it was created, loaded or restored by a rollback.

    @classmethod
    def of(cls, entry: TableEntry, version: int, contents: DataFile | HostCopy | None) -> Self:
        return cls(entry.settings, version, contents, entry.table.stamp, entry.table.made_at)

    @cached_property  # Every change lists all tables again.
    def json(self) -> dict[str, Any]:
        assert not isinstance(self.contents, HostCopy)
        file = None if self.contents is None else asdict(self.contents)
        fields = {
            "settings": settings_to_json(self.settings),
            "version": self.version,
            "made_at": self.made_at,
            "file": file,
        }
        return fields | ({"stamp": self.stamp} if self.stamp else {})

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        file = fields["file"] and DataFile.from_json(fields["file"])
        settings = settings_from_json(fields["settings"])
        return cls(
            settings, fields["version"], file, fields.get("stamp", 0), fields.get("made_at", 0)
        )


@dataclass(frozen=True)
class SavedModel:
    dtype: str | None  # As was asked for when it was loaded.
    contents: DataFile | bytes = field(repr=False)  # The bytes are on no disk.

    @property
    def json(self) -> dict[str, Any]:
        assert isinstance(self.contents, DataFile)
        return {"dtype": self.dtype, "file": vars(self.contents)}

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        return cls(fields["dtype"], DataFile.from_json(fields["file"]))


@dataclass(frozen=True)
class StagedSwitch:
    """A switch that a shard is ready to make. With neither name, it is a load."""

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
    ticket: str  # In hexadecimal.
    version: int


# The manifest's fields that list things by name.
_MAPPINGS: dict[str, type[SavedTable | SavedModel | StagedSwitch]] = {
    "staged": StagedSwitch,
    "tables": SavedTable,
    "previous": SavedTable,
    "models": SavedModel,
    "previous_models": SavedModel,
}


@dataclass(frozen=True)
class Release:
    name: str
    version: int
    time: float
    tables: list[str]
    rolled_back_at: int = 0
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    epoch: int
    version: int = 0
    tables: Mapping[str, SavedTable] = field(default_factory=dict)
    logs: tuple[DataFile, ...] = ()
    snapshot_time: float = 0.0
    write_ids: DataFile | None = None
    forgotten_age: float | None = None
    forgotten_named_age: float | None = None
    releases: tuple[Release, ...] = ()  # The newest first.
    # What rolling the newest back restores: None for a table that it added.
    previous: Mapping[str, SavedTable | None] = field(default_factory=dict)
    models: Mapping[str, SavedModel] = field(default_factory=dict)
    previous_models: Mapping[str, SavedModel | None] = field(default_factory=dict)
    # The newest release's tables and models whose names have since been given to others.
    replaced_tables: Sequence[str] = ()
    replaced_models: Sequence[str] = ()
    # These three are on a shard's disk alone.
    shard: ShardIdentity | None = None
    staged: Mapping[str, StagedSwitch] = field(default_factory=dict)  # By id, in decimal.
    switched: tuple[CommittedSwitch, ...] = ()  # The oldest first.

    def files(self, *, live_only: bool = False) -> Iterator[DataFile]:
        """With `live_only`, leave out what only a rollback or a staged switch needs."""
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
        fields = {
            "format": FORMAT,
            **vars(self),
            "logs": [vars(log) for log in self.logs],
            "write_ids": self.write_ids and vars(self.write_ids),
            "releases": [vars(release) for release in self.releases],
        }
        for key in _MAPPINGS:
            fields[key] = {name: saved and saved.json for name, saved in vars(self)[key].items()}
        if self.shard is None:
            del fields["shard"], fields["staged"], fields["switched"]
        else:
            fields["shard"] = vars(self.shard)
        body = json.dumps(fields).encode()[:-1]
        return b'%b, "checksum": %d}\n' % (body, _native.crc32c(body))

    @classmethod
    def decode(cls, data: bytes) -> tuple[Self, int]:
        """Return the manifest and its format, or raise ValueError."""
        try:
            fields = json.loads(data)
            if (version := fields.pop("format")) > FORMAT:
                raise NewerFormat(f"is of format {version}, and this hotrows reads up to {FORMAT}")
            if fields.pop("checksum") != _native.crc32c(data.rpartition(b', "checksum": ')[0]):
                raise ValueError("its checksum is wrong")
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
            return cls(**fields), version
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"it is no manifest of hotrows: {error!r:.80}") from None


def _table_was_replaced(saved: SavedTable, release: Release, manifest: Manifest) -> bool:
    if not isinstance(saved.contents, DataFile):  # It was created, and a release only loads tables.
        return True
    for ticket, version in manifest.switched:
        if version == release.version:
            return saved.stamp != switch_id(bytes.fromhex(ticket))
    # A later file is from a load or from a snapshot. It counts as a load's, which loses nothing.
    return saved.version != release.version


def upgrade_format_1(manifest: Manifest, modified_at: Callable[[str], float]) -> Manifest:
    """`modified_at` returns the time at which a file was written, in seconds since 1970."""
    # Format 1 forgot ids of both kinds together.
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
