"""This module registers ops, and derives each op's inputs and attributes from its signature.

Positional parameters are inputs, and their annotations say where they must be:

- `Array` is on the device.
- `HostInts` are integers that decide a shape or where values go, and so stay on the host.
- `HostArray` is the same for values of any dtype.
- `Indices` may be on the host or on the device.

Keyword-only parameters are attributes, under their ONNX names. An op with optional outputs returns
`num_outputs` of them. `opset` is not an attribute: it receives the opset of the model.
"""

import copy
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NewType, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server._native import MAX_INPUTS
from hotrows_server.dense._array import Array
from hotrows_server.dense._errors import deferred_checks, with_prefix
from hotrows_server.dense._layout import MAX_RANK

HostInts = NewType("HostInts", NDArray[np.int64])
HostArray = NewType("HostArray", NDArray[Any])
Flag = NewType("Flag", int)
OFF, ON = Flag(0), Flag(1)  # ONNX has no bool attributes, so it uses these integers.
Ints = tuple[int, ...]
Scalar = float | NDArray[Any]  # Only a model's file can give an array, and with it a dtype.
Indices = HostInts | Array  # Indices on the device stay there, so that the host need not wait.

_F = TypeVar("_F", bound=Callable[..., Any])
_ATTRIBUTE_TYPES: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    int: ("an integer", lambda value: isinstance(value, int)),
    Flag: ("0 or 1", lambda value: isinstance(value, int) and value in (0, 1)),
    float: ("a number", lambda value: isinstance(value, int | float)),
    str: ("a string", lambda value: isinstance(value, str)),
    Ints: ("a list of integers", lambda value: isinstance(value, tuple)),
    Scalar: ("one number", lambda value: np.size(value) == 1 and not isinstance(value, str | None)),
}


def _without_none(annotation: Any) -> Any:
    """Return X for an annotation of `X | None`, and any other annotation unchanged."""
    options = typing.get_args(annotation)
    return options[0] if type(None) in options else annotation


def _attribute_type(annotation: Any) -> tuple[str, Callable[[Any], bool]]:
    if typing.get_origin(annotation) is not Literal:
        return _ATTRIBUTE_TYPES[_without_none(annotation)]
    names = typing.get_args(annotation)
    return f"one of {', '.join(names)}", lambda value: isinstance(value, str) and value in names


def _holds_integers(values: Any) -> bool:
    """Return whether an input holds integers. An empty NumPy array passes whatever its dtype."""
    if isinstance(values, Array):
        return values.dtype.kind == "i"
    return isinstance(values, np.ndarray) and (values.dtype.kind == "i" or not values.size)


class Op:
    """An `Op` wraps the function that implements an ONNX op, and validates its arguments."""

    def __init__(self, name: str, function: Callable[..., Any], outputs: int = 1) -> None:
        self.name = name
        self.max_outputs = outputs
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        inputs = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
        named = [each for each in inputs if each.kind is not each.VAR_POSITIONAL]
        self._min_inputs = sum(each.default is each.empty for each in named)
        self._max_inputs = len(named) if named == inputs else MAX_INPUTS
        self._variadic = named != inputs
        kinds = dict(enumerate(_without_none(each.annotation) for each in named))
        self.index_inputs = {at for at, kind in kinds.items() if kind == Indices}
        self._host_arrays = {at for at, kind in kinds.items() if kind is HostArray}
        # These are the positions of the inputs that are passed as NumPy arrays where possible.
        self.on_host = {at for at, kind in kinds.items() if kind is not Array}
        self.attributes = {each.name: each for each in parameters if each not in inputs}
        self.takes_opset = self.attributes.pop("opset", None) is not None

    def unchecked(self) -> "Op":
        """Return a copy of this op that skips the checks of its inputs' values."""
        variant = copy.copy(self)
        variant._function = deferred_checks()(self._function)  # The collected checks are discarded.
        return variant

    def check(
        self, inputs: Sequence[object], attributes: Mapping[str, Any], unbounded: bool = False
    ) -> None:
        """Validate the attributes and the number of inputs. An omitted input is None.

        `unbounded` lifts the limit on the number of inputs of a variadic op.
        """
        limit = len(inputs) if unbounded and self._variadic else self._max_inputs
        if not self._min_inputs <= len(inputs) <= limit:
            low, high = self._min_inputs, self._max_inputs
            count = f"{low} to {high}" if high > low else low
            raise InvalidRequest(f"{self.name} takes {count} inputs, not {len(inputs)}")
        for at, value in enumerate(inputs):
            if value is None and (at < self._min_inputs or self._variadic):
                raise InvalidRequest(f"{self.name} needs its input {at}")
        for name, value in sorted(attributes.items()):
            if name not in self.attributes:
                known = ", ".join(sorted(self.attributes)) or "none"
                raise InvalidRequest(f"{self.name} has no attribute {brief(name)}; it has {known}")
            kind, is_valid = _attribute_type(self.attributes[name].annotation)
            if not is_valid(value):
                raise InvalidRequest(f"{self.name}: {name} must be {kind}, not {brief(value)}")
        for name, each in self.attributes.items():
            if each.default is each.empty and name not in attributes:
                raise InvalidRequest(f"{self.name} needs the attribute {name}")
        if not 1 <= (wanted := attributes.get("num_outputs", 1)) <= self.max_outputs:
            raise InvalidRequest(f"{self.name} gives 1 to {self.max_outputs} outputs, not {wanted}")

    def run(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
        try:
            for at, given in enumerate(inputs):
                if at not in self.on_host or given is None:
                    continue
                if at in self._host_arrays and not isinstance(given, np.ndarray):
                    raise InvalidRequest(f"input {at} must be an array, not rows of a table")
                if at not in self._host_arrays and not _holds_integers(given):
                    raise InvalidRequest(f"input {at} must be integers, not {given.dtype}")
            outputs = self._function(*inputs, **attributes)
        except InvalidRequest as error:
            raise with_prefix(f"{self.name}: ", error) from None
        return outputs if isinstance(outputs, tuple) else (outputs,)


OPS: dict[str, Op] = {}


def op(name: str, outputs: int = 1) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS[name] = Op(name, function, outputs)
        return function

    return register


def find(name: str) -> Op:
    if name not in OPS:
        raise InvalidRequest(f"there is no op {brief(name)}; the ops are {', '.join(sorted(OPS))}")
    return OPS[name]


def as_ints(what: str, values: HostInts, limit: int = MAX_RANK) -> Ints:
    """Return a host input, such as a shape or a list of axes, as a tuple of integers."""
    if values.ndim > 1 or values.size > limit:
        raise InvalidRequest(
            f"{what} must be a list of up to {limit} integers, not of shape {values.shape}"
        )
    return tuple(map(int, values.reshape(-1)))


def as_item(what: str, values: NDArray[Any]) -> Any:
    """Return a host input that must hold a single value as a Python number."""
    if values.size != 1:
        raise InvalidRequest(f"{what} must be one number, not of shape {values.shape}")
    return values.item()
