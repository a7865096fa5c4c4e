"""This module pairs an engine table with its name and settings, and converts those settings."""

import dataclasses
import hashlib
from functools import cached_property
from typing import Self

from hotrows import SGD, Adagrad, Adam, Normal, RowwiseAdagrad, Zeros
from hotrows._common.dtypes import table_code
from hotrows._common.settings import Init, Settings, with_seed
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server import _native
from hotrows_server._store.cancellation import NOT_CANCELLED, Cancellation


@dataclasses.dataclass(frozen=True, eq=False)
class TableEntry:
    """A `TableEntry` is a table in the engine, together with its name and its settings."""

    name: str
    settings: Settings
    table: _native.Table

    @classmethod
    def make(
        cls,
        engine: _native.Engine,
        name: str,
        settings: Settings,
        cancellation: Cancellation = NOT_CANCELLED,
        *,
        to_fill: bool = False,
    ) -> Self:
        """Create a table that no request can find yet.

        With `to_fill`, the caller promises to set every row, so a dense table's initial values are
        not computed.
        """
        made = settings
        # A dense table uses its initializer only at creation.
        if to_fill and settings.num_rows is not None:
            made = dataclasses.replace(settings, init=Zeros())
        # Python also runs its signal handlers during each check, so Ctrl-C stops this too.
        table = engine.make_table(name, native_settings(made, name), cancellation.check)
        return cls(name, settings, table)

    @cached_property  # This is cached because a status has the settings of every table.
    def _settings_message(self) -> pb.TableSettings:
        return self.settings.to_proto()

    def info(self) -> pb.TableInfo:
        counts = self.table.counts()
        bytes_on = {
            "device": counts["index_bytes"] + counts["cache_bytes"],
            "host": counts["text_bytes"],
        }
        bytes_on[self.settings.placement] += counts["row_bytes"] + counts["state_bytes"]
        return pb.TableInfo(
            name=self.name,
            settings=self._settings_message,
            size=counts["size"],
            steps=counts["steps"],
            row_bytes=counts["row_bytes"],
            state_bytes=counts["state_bytes"],
            index_bytes=counts["index_bytes"],
            device_bytes=bytes_on["device"],
            host_bytes=bytes_on["host"],
            stamp=self.table.stamp,
        )

    def nbytes(self) -> int:
        counts = self.table.counts()
        return sum(
            counts[part] for part in ("row_bytes", "state_bytes", "index_bytes", "text_bytes")
        )


_OPTIMIZERS = SGD, Adagrad, RowwiseAdagrad, Adam  # The index is the engine's code for the kind.


def _native_init(init: Init) -> _native.Init:
    if isinstance(init, Zeros):
        return _native.Init.zeros()
    assert init.seed is not None
    if isinstance(init, Normal):
        return _native.Init.normal(init.std, init.seed)
    return _native.Init.uniform(init.low, init.high, init.seed)


def native_settings(settings: Settings, name: str) -> _native.TableSettings:
    optimizer = settings.optimizer
    return _native.TableSettings(
        dim=settings.dim,
        num_rows=settings.num_rows or 0,
        string_keys=settings.key_type == "string",
        unsigned_keys=settings.key_type == "uint64",
        dtype=table_code(settings.dtype),
        on_host=settings.placement == "host",
        cache_bytes=settings.cache_bytes,
        init=_native_init(with_seed(settings.init, name)),
        optimizer=_native.Optimizer(_OPTIMIZERS.index(type(optimizer)), **vars(optimizer)),
    )


def describe_differences(existing: Settings, requested: Settings) -> list[str]:
    return [
        f"its {field.name} is {have}, not {want}"
        for field in dataclasses.fields(Settings)
        if (have := getattr(existing, field.name)) != (want := getattr(requested, field.name))
    ]


def creation_stamp(settings: Settings, proposed: int) -> int:
    """Return the stamp of a table that is created on a shard.

    The upper half comes from the proposed stamp, if there is one, and distinguishes the table from
    earlier tables of the same name. The lower half is a digest of the settings, which distinguishes
    a created table from a loaded one.
    """
    digest = hashlib.sha256(settings.to_proto().SerializeToString(deterministic=True)).digest()
    stamp = int.from_bytes(digest[:8], "little") | 1
    return (proposed or stamp) >> 32 << 32 | stamp % 2**32
