"""What an op takes, which is read off its function's signature.

Positional parameters are its inputs: an `Array`, or `Host` for integers that decide a shape or are
checked, and so stay on the host. Keyword-only ones are its attributes.
"""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NewType, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._errors import brief
from hotrows_server._native import MAX_INPUTS
from hotrows_server.dense._array import Array
from hotrows_server.dense._layout import MAX_RANK

Host = NewType("Host", NDArray[np.int64])
Flag = NewType("Flag", int)
OFF, ON = Flag(0), Flag(1)
Ints = tuple[int, ...]

_F = TypeVar("_F", bound=Callable[..., Any])
_KINDS: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    int: ("an integer", lambda value: isinstance(value, int)),
    Flag: ("0 or 1", lambda value: isinstance(value, int) and value in (0, 1)),
    float: ("a number", lambda value: isinstance(value, int | float)),
    str: ("a string", lambda value: isinstance(value, str)),
    Ints: ("a list of integers", lambda value: isinstance(value, tuple)),
}


def _plain(annotation: Any) -> Any:
    """Return X of `X | None`."""
    options = typing.get_args(annotation)
    return options[0] if type(None) in options else annotation


def _integers(values: Any) -> bool:
    """An empty list has no type of its own."""
    return isinstance(values, np.ndarray) and (values.dtype.kind == "i" or not values.size)


class Op:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        inputs = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
        named = [each for each in inputs if each.kind is not each.VAR_POSITIONAL]
        self._least = sum(each.default is each.empty for each in named)
        self._most = len(named) if named == inputs else MAX_INPUTS
        self._variadic = named != inputs
        self.on_host = {at for at, each in enumerate(named) if _plain(each.annotation) is Host}
        self.attributes = {each.name: each for each in parameters if each not in inputs}

    def check(self, inputs: Sequence[object], attributes: Mapping[str, Any]) -> None:
        """Check what needs no shapes. An input that is left out is None."""
        if not self._least <= len(inputs) <= self._most:
            count = f"{self._least} to {self._most}" if self._most > self._least else self._least
            raise InvalidRequest(f"{self.name} takes {count} inputs, not {len(inputs)}")
        for at, value in enumerate(inputs):
            if value is None and (at < self._least or self._variadic):
                raise InvalidRequest(f"{self.name} needs its input {at}")
        for name, value in sorted(attributes.items()):
            if name not in self.attributes:
                known = ", ".join(sorted(self.attributes)) or "none"
                raise InvalidRequest(f"{self.name} has no attribute {brief(name)}; it has {known}")
            wanted, suits = _KINDS[_plain(self.attributes[name].annotation)]
            if not suits(value):
                raise InvalidRequest(f"{self.name}: {name} must be {wanted}, not {brief(value)}")
        for name, each in self.attributes.items():
            if each.default is each.empty and name not in attributes:
                raise InvalidRequest(f"{self.name} needs the attribute {name}")

    def run(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
        try:
            for at, given in enumerate(inputs):
                if at in self.on_host and given is not None and not _integers(given):
                    raise InvalidRequest(f"input {at} must be integers, not {given.dtype}")
            outputs = self._function(*inputs, **attributes)
        except InvalidRequest as error:
            raise InvalidRequest(f"{self.name}: {error}") from None
        return outputs if isinstance(outputs, tuple) else (outputs,)


OPS: dict[str, Op] = {}


def op(name: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OPS[name] = Op(name, function)
        return function

    return register


def find(name: str) -> Op:
    if name not in OPS:
        raise InvalidRequest(f"there is no op {brief(name)}; the ops are {', '.join(sorted(OPS))}")
    return OPS[name]


def listed(what: str, values: Host) -> Ints:
    """Return an input that has a number for each axis."""
    if values.ndim > 1 or values.size > MAX_RANK:
        raise InvalidRequest(
            f"{what} must be a list of up to {MAX_RANK} integers, not of shape {values.shape}"
        )
    return tuple(map(int, values.reshape(-1)))
