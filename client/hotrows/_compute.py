"""Reduces a dense op to what travels. The server knows the ops, and checks the rest."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrows import _scalars
from hotrows._arrays import Adopt, dense_values
from hotrows._errors import InvalidRequest, brief
from hotrows._ops import Lookup, Pool
from hotrows._plan import Plan, plan_read
from hotrows.v1 import hotrows_pb2 as pb

Input = NDArray[Any] | Plan | None


def _text(value: str) -> str:
    """A lone surrogate has no UTF-8. What stands for it is refused like any unknown name."""
    return value.encode(errors="replace").decode()


def _attribute(name: str, value: Any) -> pb.Attribute:
    def integer(item: Any) -> int:
        plain = int(item) if isinstance(item, bool) else item
        return _scalars.integer(f"attribute {brief(name)}", plain, -(2**63), 2**63 - 1)

    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):  # As the onnx package has its strings.
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return pb.Attribute(text=_text(value))
    if isinstance(value, numbers.Integral):
        return pb.Attribute(integer=integer(value))
    if isinstance(value, numbers.Real):
        return pb.Attribute(number=float(value))
    if isinstance(value, Sequence):
        return pb.Attribute(integers=pb.Attribute.Integers(values=map(integer, value)))
    raise InvalidRequest(
        f"attribute {brief(name)} must be a number, a string or a list of integers, "
        f"not {brief(value)}"
    )


def plan_operator(op: object, attributes: Mapping[str, Any]) -> pb.Operator:
    if not isinstance(op, str):
        raise InvalidRequest(f"the op must be an ONNX name, such as 'MatMul', not {brief(op)}")
    given = {_text(k): _attribute(k, v) for k, v in attributes.items() if v is not None}
    return pb.Operator(name=_text(op), attributes=given)


def plan_inputs(inputs: Sequence[Any], adopt: Adopt) -> list[Input]:
    def plan(position: int, value: Any) -> Any:
        if isinstance(value, Lookup | Pool):
            if value.out is not None:
                raise InvalidRequest(f"input {position} has out=, but its rows stay on the server")
            return plan_read(value, adopt)
        what = f"the values of input {position}"
        return None if value is None else dense_values(what, value, adopt)

    return [plan(position, value) for position, value in enumerate(inputs)]
