"""This module defines call results, and the descriptions of tables, models and releases.

It also builds those descriptions from their proto messages.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import DENSE
from hotrows._common.optimizers import Optimizer
from hotrows._common.settings import Init, KeyType, Placement, Settings
from hotrows.v1 import hotrows_pb2 as pb

Version = int | tuple[int, ...]
"""The version of a single server, or a tuple with the version of each shard."""


class ReadResult:
    """A `ReadResult` is the result of one read op. The caller owns its arrays."""

    __slots__ = ("_found", "_ids_shape", "rows", "version")

    def __init__(
        self,
        rows: NDArray[Any],
        found: NDArray[np.bool_] | None,
        version: Version,
        ids_shape: tuple[int, ...],
    ) -> None:
        self.rows = rows
        """The shape is ids.shape + (dim,) for a lookup, (bags, dim) for a pool, and
        (batch, tables, dim) for `Features`."""
        self.version = version
        """The version that was read. Each write, load, release and rollback adds one."""
        self._found = None if found is None else found.reshape(ids_shape)
        self._ids_shape = ids_shape

    @property
    def found(self) -> NDArray[np.bool_]:
        """This array says for each id whether the table has it."""
        if self._found is None:
            # Few callers use this array, so it is created on demand, on the same device as the
            # rows.
            self._found = np.ones_like(self.rows, np.bool_, shape=self._ids_shape)
        return self._found

    def __repr__(self) -> str:
        return f"ReadResult(rows={self.rows!r}, version={self.version})"


class RunResult(Mapping[str, NDArray[Any]]):
    """A `RunResult` maps a model's output names to arrays, in the model's order.

    The caller owns the arrays.
    """

    __slots__ = ("_outputs", "version")

    def __init__(self, outputs: dict[str, NDArray[Any]], version: int) -> None:
        self._outputs = outputs
        self.version = version
        """The version at which the model and all its input rows were read."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"RunResult({self._outputs!r}, version={self.version})"


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    """A `TableInfo` describes a table's settings and its current size."""

    name: str
    dim: int
    num_rows: int | None
    """The fixed number of rows of a dense table, or None for a keyed table."""
    key_type: KeyType
    dtype: str
    placement: Placement
    cache_bytes: int
    """The maximum size of the cache."""
    init: Init
    optimizer: Optimizer
    size: int
    """The number of rows that the table holds."""
    steps: int
    """The number of optimizer steps taken."""
    row_bytes: int
    """The size of the rows, including the spare capacity of a keyed table."""
    state_bytes: int
    """The size of the optimizer's state, which is 0 until the first update."""
    index_bytes: int
    """The size of a keyed table's index on the device."""
    device_bytes: int
    """The table's total memory on the device, including its cache."""
    host_bytes: int
    """The table's total memory on the host, including its string keys."""


# A status can have thousands of tables, which mostly share their settings.
@functools.lru_cache(maxsize=64)
def _parse_settings(serialised: bytes) -> Settings:
    return Settings.from_proto(pb.TableSettings.FromString(serialised))


def table_info(message: pb.TableInfo) -> TableInfo:
    return TableInfo(
        name=message.name,
        size=message.size,
        steps=message.steps,
        row_bytes=message.row_bytes,
        state_bytes=message.state_bytes,
        index_bytes=message.index_bytes,
        device_bytes=message.device_bytes,
        host_bytes=message.host_bytes,
        **vars(_parse_settings(message.settings.SerializeToString())),
    )


@dataclass(frozen=True, kw_only=True)
class Release:
    """A `Release` is a set of tables and models that became live together."""

    name: str
    version: Version
    time: datetime
    tables: tuple[str, ...]
    models: tuple[str, ...]
    rolled_back: bool


def release(message: pb.Release, version: Version | None = None) -> Release:
    return Release(
        name=message.name,
        version=message.version if version is None else version,
        time=datetime.fromtimestamp(message.time, UTC),
        tables=tuple(message.tables),
        models=tuple(message.models),
        rolled_back=bool(message.rolled_back_at),
    )


class Port(NamedTuple):
    """A `Port` gives the dtype and shape of one input or output of a model."""

    dtype: str
    shape: tuple[int | str | None, ...] | None
    """A dynamic axis is a name or None. The shape is None if the model does not declare one."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A `ModelInfo` describes a model as the server runs it."""

    name: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dtype: str | None
    """The dtype that was passed to `load_model`."""
    ops: dict[str, int]
    """The number of nodes of each op that remain after optimisation."""
    device_bytes: int
    """The size of the model's weights."""


def _port(port: pb.ModelInfo.Port) -> Port:
    shape = tuple(
        getattr(axis, kind) if (kind := axis.WhichOneof("kind")) else None for axis in port.shape
    )
    return Port(DENSE[port.dtype].name, None if port.any_shape else shape)


def model_info(message: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        name=message.name,
        inputs={port.name: _port(port) for port in message.inputs},
        outputs={port.name: _port(port) for port in message.outputs},
        dtype=DENSE[message.dtype].name if message.dtype else None,
        ops=dict(sorted(message.ops.items())),
        device_bytes=message.device_bytes,
    )
