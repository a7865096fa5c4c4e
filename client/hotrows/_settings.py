"""A table's settings. The SDK and the server check them with the same code."""

from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, TypeVar

from hotrows import _scalars
from hotrows._dtypes import FLOATS, float_code, largest
from hotrows._errors import InvalidRequest, brief
from hotrows.v1 import hotrows_pb2 as pb

MAX_DIM = 16_384


class _Checked:
    def __post_init__(self: Any) -> None:
        for field in fields(self):
            value: object = getattr(self, field.name)
            if field.name != "seed":
                value = _scalars.number(field.name, value, signed=field.name in ("low", "high"))
            elif value is not None:
                value = _scalars.integer("seed", value, 0, 2**64 - 1)
            object.__setattr__(self, field.name, value)


@dataclass(frozen=True)
class Zeros:
    """Rows start as zeros."""


@dataclass(frozen=True)
class Normal(_Checked):
    """Rows start normally distributed around 0. With no seed, the table's name gives one."""

    std: float
    seed: int | None = None


@dataclass(frozen=True)
class Uniform(_Checked):
    """Rows start uniformly distributed. With no seed, the table's name gives one."""

    low: float
    high: float
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidRequest(f"low ({self.low}) must not be above high ({self.high})")


@dataclass(frozen=True)
class SGD(_Checked):
    """Plain gradient descent, which keeps no state."""

    lr: float = 0.01


@dataclass(frozen=True)
class Adagrad(_Checked):
    """As `torch.optim.Adagrad` on sparse gradients. Keeps a float32 for each value."""

    lr: float = 0.01
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


Init = Zeros | Normal | Uniform
Optimizer = SGD | Adagrad

# By their names in the proto's oneofs. The first of each is the default.
_INITS: dict[str, type[Init]] = {"zeros": Zeros, "normal": Normal, "uniform": Uniform}
_OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adagrad": Adagrad}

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
    return kinds[name](
        **{
            field.name: getattr(given, field.name)
            for field in given.DESCRIPTOR.fields
            if not field.has_presence or given.HasField(field.name)
        }
    )


@dataclass(frozen=True)
class Settings:
    dim: int
    num_rows: int
    dtype: str
    init: Init
    optimizer: Optimizer

    @classmethod
    def checked(cls, dim: Any, num_rows: Any, dtype: Any, init: Any, optimizer: Any) -> "Settings":
        if num_rows is None:
            raise InvalidRequest("num_rows is required: tables are dense, with ids 0 to num_rows-1")
        kind = FLOATS[float_code(dtype)]
        most = largest(kind)
        for name in ("std", "low", "high"):
            if isinstance(init, Normal | Uniform) and abs(getattr(init, name, 0.0)) > most:
                raise InvalidRequest(f"{name} of {init} is out of range for {kind.name}")
        return cls(
            _scalars.integer("dim", dim, 1, MAX_DIM),
            _scalars.integer("num_rows", num_rows, 1, 2**63 - 1),
            kind.name,
            Zeros() if init is None else init,
            SGD() if optimizer is None else optimizer,
        )

    @classmethod
    def from_proto(cls, message: pb.TableSettings) -> "Settings":
        return cls.checked(
            message.dim,
            message.num_rows if message.HasField("num_rows") else None,
            FLOATS.get(message.dtype or pb.DTYPE_FLOAT32, message.dtype),
            _from_oneof("init", message.init, _INITS),
            _from_oneof("optimizer", message.optimizer, _OPTIMIZERS),
        )

    def to_proto(self) -> pb.TableSettings:
        return pb.TableSettings(
            dim=self.dim,
            num_rows=self.num_rows,
            dtype=pb.DType.Name(float_code(self.dtype)),
            init=_to_oneof("init", self.init, _INITS),
            optimizer=_to_oneof("optimizer", self.optimizer, _OPTIMIZERS),
        )
