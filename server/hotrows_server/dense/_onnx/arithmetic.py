"""This module implements ONNX's elementwise arithmetic, comparisons and casts."""

import functools
import math
import operator
from typing import Any

import numpy as np

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT32, INT64, dense_dtype
from hotrows_server.dense import _elementwise
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp
from hotrows_server.dense._elementwise import same_type
from hotrows_server.dense._onnx.registry import OFF, ON, Flag, op
from hotrows_server.dense._operands import as_dtype, is_float, operand, require_floats

# The keys are the data types of ONNX's TensorProto.
ONNX_DTYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 16: "bfloat16"}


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


def to_float32(x: Array) -> Array:
    return as_dtype(require_floats("it", x), FLOAT32)


def floats_to_float32(x: Array) -> Array:
    return as_dtype(x, FLOAT32) if is_float(x) else x


def div_rem(x: Array, by: Array | int) -> tuple[Array, Array]:
    """Return the truncated quotient of integers, and the remainder, which has the sign of `x`."""
    quotient = same_type(MapOp.divide, x, by)
    return quotient, x - quotient * by


_unary("Neg", MapOp.negative)
_unary("Abs", MapOp.absolute)
_unary("Sqrt", MapOp.sqrt)
_unary("Exp", MapOp.exp)
_unary("Log", MapOp.log)
_unary("Sin", MapOp.sin)
_unary("Cos", MapOp.cos)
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


@op("Not")
def _not(x: Array) -> Array:
    return ~x


@op("Where")
def _where(condition: Array, x: Array, y: Array) -> Array:
    return select(condition, x, y)


@op("Pow")
def _pow(base: Array, exponent: Array) -> Array:
    """Raise to a power. Unlike other operands, these may differ in dtype; the base's is kept."""
    if base.dtype == exponent.dtype or base.dtype.kind == "b":
        return same_type(MapOp.power, base, exponent)
    if not (is_float(base) or is_float(exponent)):
        power = same_type(MapOp.power, as_dtype(base, INT64), as_dtype(exponent, INT64))
        return as_dtype(power, base.dtype)
    wide = as_dtype(base, FLOAT32)
    power = same_type(MapOp.power, wide, as_dtype(exponent, FLOAT32))
    if not is_float(base):  # An integral exponent must give an exact result, without float32.
        integral = _elementwise.cast(exponent, base.dtype)
        is_integral = integral.astype(exponent.dtype) == exponent
        exact = same_type(MapOp.power, base, select(is_integral, integral, 1))
        return select(is_integral, exact, select(is_integral, 0, power).astype(base.dtype))
    if exponent.dtype.kind == "i":
        # float32 rounds an odd exponent above 2^24 to an even one, which would lose the sign of a
        # negative base.
        lost = div_rem(exponent, 2)[1].astype(FLOAT32) * (abs(exponent) > 2**24).astype(FLOAT32)
        power = power * same_type(MapOp.power, wide, lost)
    return as_dtype(power, base.dtype)


def cast_dtype(what: str, to: int) -> np.dtype[Any]:
    if to not in ONNX_DTYPES:
        known = ", ".join(f"{number} ({name})" for number, name in ONNX_DTYPES.items())
        raise InvalidRequest(f"{what} must be one of {known}, not {to}")
    return dense_dtype(ONNX_DTYPES[to])


@op("Cast")
def _cast(x: Array, *, to: int, saturate: Flag = ON, round_mode: str = "up") -> Array:
    """Cast an array. `saturate` and `round_mode` are only for 8-bit floats, and are ignored."""
    return as_dtype(x, cast_dtype("to", to))


@op("CastLike")
def _cast_like(x: Array, like: Array, *, saturate: Flag = ON, round_mode: str = "up") -> Array:
    return as_dtype(x, like.dtype)


@op("Mean")
def _mean(first: Array, *others: Array) -> Array:
    wide = (to_float32(operand(require_floats("it", first), each)) for each in (first, *others))
    return as_dtype(functools.reduce(operator.add, wide) / (1 + len(others)), first.dtype)


@op("Reciprocal")
def _reciprocal(x: Array) -> Array:
    return 1 / require_floats("it", x)


@op("Mod")
def _mod(a: Array, b: Array, *, fmod: Flag = OFF) -> Array:
    if a.dtype.kind != "i":
        raise InvalidRequest(f"it takes integers, not {a.dtype}")
    rest = div_rem(a, b)[1]
    return rest if fmod else select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@op("Sign")
def _sign(x: Array) -> Array:
    return select(x > 0, 1, select(x < 0, -1, x))


@op("Floor")
def _floor(x: Array) -> Array:
    wide = to_float32(x)
    whole = _elementwise.cast(wide, INT32).astype(FLOAT32)
    # Every float32 from 2^23 up is already integral, and may not fit in an int32.
    floor = select(abs(wide) < 2**23, whole - (whole > wide).astype(FLOAT32), wide)
    return as_dtype(floor, x.dtype)


@op("Ceil")
def _ceil(x: Array) -> Array:
    return -_floor(-require_floats("it", x))


@op("Clip")
def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    for function, bound in ((MapOp.maximum, low), (MapOp.minimum, high)):
        if bound is not None:
            if bound.size != 1:
                raise InvalidRequest(f"a bound must be one number, not of shape {bound.shape}")
            x = same_type(function, x, bound.reshape(()))
    return x


@op("IsNaN")
def _is_nan(x: Array) -> Array:
    return same_type(MapOp.not_equal, require_floats("it", x), x)


@op("IsInf")
def _is_inf(x: Array, *, detect_negative: Flag = ON, detect_positive: Flag = ON) -> Array:
    require_floats("it", x)
    if detect_negative and detect_positive:
        return same_type(MapOp.equal, abs(x), math.inf)
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return same_type(MapOp.equal, x, sought)
