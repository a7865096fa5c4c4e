"""This module defines and validates a table's settings, including its row initialisers."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from hotrows._common import scalars
from hotrows._common.dtypes import FLOATS, TABLE_CODES, largest, table_code
from hotrows._common.errors import InvalidRequest, Reason
from hotrows._common.formatting import brief
from hotrows._common.optimizers import SGD, Adagrad, Adam, Optimizer, RowwiseAdagrad
from hotrows._common.scalars import CheckedFields
from hotrows.v1 import hotrows_pb2 as pb

MAX_DIM = 16_384
_LARGEST_INT8_VALUE = 2.0**126
# `Normal` gives no value more standard deviations from 0 than this. See docs/numerics.md.
_MAX_DEVIATIONS = 5.77

KeyType = Literal["int64", "uint64", "string"]
Placement = Literal["device", "host"]

KEY_CODES = {"int64": pb.DTYPE_INT64, "uint64": pb.DTYPE_UINT64, "string": pb.DTYPE_STRING}
_PLACEMENTS = {"device": pb.PLACEMENT_DEVICE, "host": pb.PLACEMENT_HOST}


@dataclass(frozen=True)
class Zeros:
    """`Zeros` makes a table's rows start as zeros."""


@dataclass(frozen=True)
class Normal(CheckedFields):
    """`Normal` draws initial rows around 0. By default, the table's name gives the seed."""

    std: float
    seed: int | None = None


@dataclass(frozen=True)
class Uniform(CheckedFields):
    """`Uniform` draws initial rows from a range. By default, the table's name gives the seed."""

    low: float
    high: float
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidRequest(f"low ({self.low}) must not be above high ({self.high})")


Init = Zeros | Normal | Uniform


def largest_value(dtype: str) -> float:
    """Return the largest magnitude that a table of this dtype accepts."""
    code = table_code(dtype)
    return largest(FLOATS[code]) if code in FLOATS else _LARGEST_INT8_VALUE


def with_seed(init: Init, table: str) -> Init:
    """Return the init with an explicit seed, derived from the table's name if it had none."""
    if isinstance(init, Zeros) or init.seed is not None:
        return init
    # Initial rows are part of the disk format, so this derivation must never change.
    return replace(init, seed=int.from_bytes(hashlib.sha256(table.encode()).digest()[:8], "little"))


# The keys are the field names in the proto's oneofs. The first entry of each dict is the default.
INITS: dict[str, type[Init]] = {"zeros": Zeros, "normal": Normal, "uniform": Uniform}
OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": Adam,
}

_Kind = TypeVar("_Kind")


def _to_oneof(what: str, value: Any, kinds: dict[str, type[_Kind]]) -> dict[str, Any]:
    for name, kind in kinds.items():
        if isinstance(value, kind):
            return {name: asdict(value)}  # type: ignore[call-overload]
    names = ", ".join(f"hotrows.{kind.__name__}(...)" for kind in kinds.values())
    raise InvalidRequest(f"{what} must be one of {names}, not {brief(value)}")


def _from_oneof(what: str, message: Any, kinds: dict[str, type[_Kind]]) -> _Kind:
    name = message.WhichOneof("kind")
    if name is None:
        if message.ByteSize():
            raise InvalidRequest(f"the {what} is of an unknown kind; upgrade hotrows")
        return next(iter(kinds.values()))()
    given = getattr(message, name)
    values = {}
    for field in given.DESCRIPTOR.fields:
        value = getattr(given, field.name)
        # An optional field that is not set, or an empty repeated one, keeps the class's default.
        if given.HasField(field.name) if field.has_presence else value != []:
            values[field.name] = value
    return kinds[name](**values)


def _name_of(what: str, code: int, codes: Mapping[Any, int], enum: Any = pb.DType) -> Any:
    for name, known in codes.items():
        if known == code:
            return name
    given = enum.Name(code) if code in enum.values() else code
    known_names = ", ".join(map(enum.Name, codes.values()))
    raise InvalidRequest(f"{what} must be one of {known_names}, not {given}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A `Settings` holds the validated options that a table is created with."""

    dim: int
    num_rows: int | None
    key_type: KeyType
    dtype: str
    placement: Placement
    cache_bytes: int
    init: Init
    optimizer: Optimizer

    @classmethod
    def checked(
        cls,
        *,
        dim: Any,
        num_rows: Any,
        key_type: Any,
        dtype: Any,
        placement: Any,
        cache_bytes: Any,
        init: Any,
        optimizer: Any,
    ) -> "Settings":
        scalars.choice("key_type", key_type, KEY_CODES)
        if num_rows is not None:
            num_rows = scalars.integer("num_rows", num_rows, 1, 2**63 - 1)
            if key_type != "int64":
                raise InvalidRequest(
                    f"key_type={key_type!r} is for a keyed table; leave num_rows out"
                )
        scalars.choice("placement", placement, _PLACEMENTS)
        cache_bytes = scalars.integer("cache_bytes", cache_bytes, 0, 2**63 - 1)
        if cache_bytes and placement != "host":
            raise InvalidRequest("cache_bytes is for a table with placement='host'")
        dtype = _name_of("dtype", table_code(dtype), TABLE_CODES)
        limit = largest_value(dtype)
        for name in ("std", "low", "high"):
            if isinstance(init, Normal | Uniform) and abs(getattr(init, name, 0.0)) > limit:
                raise InvalidRequest(f"{name} of {init} is out of range for {dtype}")
        return cls(
            dim=scalars.integer("dim", dim, 1, MAX_DIM),
            num_rows=num_rows,
            key_type=key_type,
            dtype=dtype,
            placement=placement,
            cache_bytes=cache_bytes,
            init=Zeros() if init is None else init,
            optimizer=SGD() if optimizer is None else optimizer,
        )

    def check_initial_rows_fit(self, table: str) -> None:
        """Reject an init that can overflow the dtype.

        Only new tables are checked, because a stored table must open whatever its init is.
        """
        limit = largest_value(self.dtype) / _MAX_DEVIATIONS
        if isinstance(self.init, Normal) and self.init.std > limit:
            raise InvalidRequest(
                f"{self.init} gives values that are out of range for {self.dtype}",
                advice=f"use a std below {limit:.5g}",
                reason=Reason.VALUE_OUT_OF_RANGE,
                table=table,
            )

    @classmethod
    def from_proto(cls, message: pb.TableSettings) -> "Settings":
        return cls.checked(
            dim=message.dim,
            num_rows=message.num_rows if message.HasField("num_rows") else None,
            key_type=_name_of("key_type", message.key_type or pb.DTYPE_INT64, KEY_CODES),
            dtype=_name_of("dtype", message.dtype or pb.DTYPE_FLOAT32, TABLE_CODES),
            placement=_name_of("placement", message.placement, _PLACEMENTS, pb.Placement),
            cache_bytes=message.cache_bytes,
            init=_from_oneof("init", message.init, INITS),
            optimizer=_from_oneof("optimizer", message.optimizer, OPTIMIZERS),
        )

    def to_proto(self) -> pb.TableSettings:
        return pb.TableSettings(
            dim=self.dim,
            num_rows=self.num_rows,
            key_type=KEY_CODES[self.key_type],
            dtype=pb.DType.Name(table_code(self.dtype)),
            placement=_PLACEMENTS[self.placement],
            cache_bytes=self.cache_bytes,
            init=_to_oneof("init", self.init, INITS),
            optimizer=_to_oneof("optimizer", self.optimizer, OPTIMIZERS),
        )
