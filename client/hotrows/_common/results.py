"""What calls return."""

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
"""A server's, or one for each shard."""


class ReadResult:
    """The result of one lookup or pool. Its arrays are the caller's own."""

    __slots__ = ("_found", "_ids_shape", "rows", "version")

    def __init__(
        self,
        rows: NDArray[Any],
        found: NDArray[np.bool_] | None,
        version: Version,
        ids_shape: tuple[int, ...],
    ) -> None:
        self.rows = rows
        """Of shape ids.shape + (dim,) for a lookup, and (bags, dim) for a pool."""
        self.version = version
        """Rises by one with each write, load, release and rollback."""
        self._found = None if found is None else found.reshape(ids_shape)
        self._ids_shape = ids_shape

    @property
    def found(self) -> NDArray[np.bool_]:
        """For each id, whether the table has it."""
        if self._found is None:
            # Made on demand, since few callers look, and on the device that the rows are on.
            self._found = np.ones_like(self.rows, np.bool_, shape=self._ids_shape)
        return self._found

    def __repr__(self) -> str:
        return f"ReadResult(rows={self.rows!r}, version={self.version})"


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    """A table's settings and its present size."""

    name: str
    dim: int
    num_rows: int | None
    """None in a keyed table."""
    key_type: KeyType
    dtype: str
    placement: Placement
    cache_bytes: int
    """The most that the cache may take."""
    init: Init
    optimizer: Optimizer
    size: int
    """Rows held."""
    steps: int
    """Optimizer steps taken."""
    row_bytes: int
    """With the room that a keyed table has grown for more."""
    state_bytes: int
    """Of the optimizer; 0 until the first update."""
    index_bytes: int
    """Of a keyed table, on the device."""
    device_bytes: int
    """All that the table holds on the device, with its cache."""
    host_bytes: int
    """All that it holds on the host, with its strings."""


@dataclass(frozen=True, kw_only=True)
class Release:
    """A set of tables and models that were switched in together."""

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
        **vars(Settings.from_proto(message.settings)),
    )


class RunResult(Mapping[str, NDArray[Any]]):
    """A model's outputs by name, in its order. The arrays are the caller's own."""

    __slots__ = ("_outputs", "version")

    def __init__(self, outputs: dict[str, NDArray[Any]], version: int) -> None:
        self._outputs = outputs
        self.version = version
        """Of the model, and of all the rows that it was given."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"RunResult({self._outputs!r}, version={self.version})"


class Port(NamedTuple):
    """What an input takes, or an output gives."""

    dtype: str
    shape: tuple[int | str | None, ...] | None
    """A dynamic axis has a name, or None. The whole is None if the model does not say."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model as the server runs it."""

    name: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dtype: str | None
    """As given to `load_model`."""
    ops: dict[str, int]
    """How many nodes of each op are left, once it is optimised."""
    device_bytes: int
    """Of its weights."""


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
