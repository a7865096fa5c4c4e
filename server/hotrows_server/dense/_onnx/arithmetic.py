"""Elementwise ops and reductions."""

import functools
import math
from collections.abc import Sequence

from hotrows import InvalidRequest
from hotrows._dtypes import FLOAT32, INT64, dense_dtype
from hotrows._errors import brief
from hotrows_server.dense import _elementwise, _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._codes import MapOp, ReduceOp
from hotrows_server.dense._elementwise import converted, floats, is_float, same_type
from hotrows_server.dense._onnx.table import OFF, ON, Flag, Host, Ints, listed, op
from hotrows_server.dense._reductions import reduce

# By their numbers in ONNX's TensorProto.
_CAST_TO = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 16: "bfloat16"}


def _unary(name: str, function: MapOp) -> None:
    @op(name)
    def run(x: Array) -> Array:
        return _elementwise.activate(function, x)


def _binary(name: str, function: MapOp, reflected: bool = False) -> None:
    @op(name)
    def run(a: Array, b: Array) -> Array:
        return same_type(function, a, b, reflected)


def _logical(name: str, function: MapOp) -> None:
    @op(name)
    def run(a: Array, b: Array) -> Array:
        return _elementwise.logical(function, a, b)


def _variadic(name: str, function: MapOp) -> None:
    @op(name)
    def run(first: Array, *others: Array) -> Array:
        return functools.reduce(functools.partial(same_type, function), others, first)


def _reduction(name: str, function: ReduceOp) -> None:
    @op(name)
    def run(
        x: Array,
        axes_input: Host | None = None,
        *,
        axes: Ints | None = None,  # As before opset 18.
        keepdims: Flag = ON,
        noop_with_empty_axes: Flag = OFF,
    ) -> Array:
        if axes_input is not None:
            if axes is not None:
                raise InvalidRequest("give the axes as an input or as an attribute, not both")
            axes = listed("the axes", axes_input)
        over = _layout.axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        if function != ReduceOp.mean or is_float(x):
            counts = function == ReduceOp.sum and x.dtype.kind == "b"
            dtype = None if counts else x.dtype
            return reduce(function, x, over, bool(keepdims), dtype=dtype, of_nothing=True)
        return _whole_mean(x, over, bool(keepdims))


def _divide(x: Array, by: int) -> tuple[Array, Array]:
    """The quotient of integers, truncated, and the remainder, which has the sign of `x`."""
    quotient = same_type(MapOp.divide, x, by)
    return quotient, x - quotient * by


def _whole_mean(x: Array, over: Sequence[int], keepdims: bool) -> Array:
    """The exact mean of integers, truncated."""
    count = math.prod(x.shape[axis] for axis in over)
    if x.dtype != INT64:
        return same_type(MapOp.divide, x.sum(over, keepdims=keepdims), count).astype(x.dtype)
    # Their sum may not fit, but those of their quotients and of their remainders do.
    quotients, remainders = (part.sum(over, keepdims=keepdims) for part in _divide(x, count))
    carried, rest = _divide(remainders, count)
    whole = quotients + carried
    above, below = (whole > 0) & (rest < 0), (whole < 0) & (rest > 0)
    return whole - above.astype(INT64) + below.astype(INT64)


_unary("Neg", MapOp.negative)
_unary("Abs", MapOp.absolute)
_unary("Sqrt", MapOp.sqrt)
_unary("Exp", MapOp.exp)
_unary("Log", MapOp.log)
_unary("Erf", MapOp.erf)
_unary("Relu", MapOp.relu)
_unary("Sigmoid", MapOp.sigmoid)
_unary("Tanh", MapOp.tanh)
_binary("Add", MapOp.add)
_binary("Sub", MapOp.subtract)
_binary("Mul", MapOp.multiply)
_binary("Div", MapOp.divide)
_binary("Equal", MapOp.equal)
_binary("Less", MapOp.less)
_binary("LessOrEqual", MapOp.less_equal)
_binary("Greater", MapOp.less, reflected=True)
_binary("GreaterOrEqual", MapOp.less_equal, reflected=True)
_logical("And", MapOp.minimum)
_logical("Or", MapOp.maximum)
_logical("Xor", MapOp.not_equal)
_variadic("Max", MapOp.maximum)
_variadic("Min", MapOp.minimum)
_variadic("Sum", MapOp.add)
_reduction("ReduceSum", ReduceOp.sum)
_reduction("ReduceMean", ReduceOp.mean)
_reduction("ReduceMax", ReduceOp.max)
_reduction("ReduceMin", ReduceOp.min)


@op("Not")
def _not(x: Array) -> Array:
    return ~x


@op("Where")
def _where(condition: Array, x: Array, y: Array) -> Array:
    return select(condition, x, y)


@op("Pow")
def _pow(base: Array, exponent: Array) -> Array:
    """The one op whose operands may differ in dtype. The result has the base's."""
    if base.dtype == exponent.dtype or base.dtype.kind == "b":
        return same_type(MapOp.power, base, exponent)
    if not (is_float(base) or is_float(exponent)):
        power = same_type(MapOp.power, converted(base, INT64), converted(exponent, INT64))
        return converted(power, base.dtype)
    wide = converted(base, FLOAT32)
    power = same_type(MapOp.power, wide, converted(exponent, FLOAT32))
    if not is_float(base):  # A whole power is to be exact, whatever float32 makes of it.
        whole = exponent.astype(base.dtype)
        exact = same_type(MapOp.power, base, whole)
        return select(whole.astype(exponent.dtype) == exponent, exact, power.astype(base.dtype))
    if exponent.dtype.kind == "i":
        # float32 makes an odd exponent past 2^24 even, which would lose a negative base's sign.
        lost = _divide(exponent, 2)[1].astype(FLOAT32) * (abs(exponent) > 2**24).astype(FLOAT32)
        power = power * same_type(MapOp.power, wide, lost)
    return converted(power, base.dtype)


@op("Gelu")
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise InvalidRequest(f"approximate must be 'none' or 'tanh', not {brief(approximate)}")
    return _elementwise.unary(MapOp.gelu if approximate == "none" else MapOp.gelu_tanh, x)


@op("Cast")
def _cast(x: Array, *, to: int, saturate: Flag = ON, round_mode: str = "up") -> Array:
    """The last two attributes are for 8-bit floats alone."""
    if to not in _CAST_TO:
        known = ", ".join(f"{number} ({name})" for number, name in _CAST_TO.items())
        raise InvalidRequest(f"to must be one of {known}, not {to}")
    return converted(x, dense_dtype(_CAST_TO[to]))


@op("Softmax")
def _softmax(x: Array, *, axis: int = -1) -> Array:
    along = _layout.axis(axis, floats("it", x).ndim)
    if not x.size:
        return x
    wide = converted(x, FLOAT32)
    powers = (wide - wide.max(along, keepdims=True)).exp()
    powers /= powers.sum(along, keepdims=True)
    return converted(powers, x.dtype)
