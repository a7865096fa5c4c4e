"""This module defines the derivative of each elementwise op and reduction.

A rule's first parameter is the gradient `g` of the op's result. Its other parameters name the
values that it reads. Only the named arrays are saved, and they must not change before the backward
pass.
"""

import math
from collections.abc import Callable
from typing import Any

from hotrows._common.dtypes import FLOAT32
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._layout import Shape
from hotrows_server.dense._operands import as_dtype

Rule = Callable[..., Array]

# Each rule maps the gradient g of y = op(x) to the gradient of x.
UNARY: dict[MapOp, Rule] = {
    MapOp.negative: lambda g: -g,
    MapOp.absolute: lambda g, x: select(x > 0, g, select(x < 0, -g, 0)),
    MapOp.relu: lambda g, y: select(y <= 0, 0, g),
    MapOp.sqrt: lambda g, y: g / (2 * y),
    MapOp.exp: lambda g, y: g * y,
    MapOp.log: lambda g, x: g / x,
    MapOp.tanh: lambda g, y: g * (1 - y * y),
    MapOp.sigmoid: lambda g, y: g * y * (1 - y),
}


def _base_grad(g: Array, a: Array, b: Any) -> Array:
    if isinstance(b, Array):
        return select(b == 0, 0, g * b * a ** (b - 1))
    return g * 0 if b == 0 else g * b * a ** (b - 1)


def _exponent_grad(g: Array, a: Any, b: Array, y: Array) -> Array:
    if not isinstance(a, Array):
        a = as_dtype(b._colocate(float(a)), b.dtype)
    return select((a == 0) & (b >= 0), 0, g * y * a.log())


def _min_max_grad(not_chosen: Array, g: Array, a: Any, b: Any) -> Array:
    """Return the gradient of the chosen operand. A tie splits it evenly, as in torch."""
    return select(not_chosen, 0, select(a == b, g / 2, g))


# Each pair of rules maps the gradient g of y = op(a, b) to the gradients of a and of b. The operand
# that is not being differentiated may be a number.
BINARY: dict[MapOp, tuple[Rule, Rule]] = {
    MapOp.add: (lambda g: g, lambda g: g),
    MapOp.subtract: (lambda g: g, lambda g: -g),
    MapOp.multiply: (lambda g, b: g * b, lambda g, a: g * a),
    MapOp.divide: (lambda g, b: g / b, lambda g, b, y: -g * (y / b)),
    MapOp.power: (_base_grad, _exponent_grad),
    MapOp.maximum: (
        lambda g, a, b: _min_max_grad(a < b, g, a, b),
        lambda g, a, b: _min_max_grad(b < a, g, a, b),
    ),
    MapOp.minimum: (
        lambda g, a, b: _min_max_grad(a > b, g, a, b),
        lambda g, a, b: _min_max_grad(b > a, g, a, b),
    ),
}


def _mean_grad(g: Array, shape: Shape, axes: Shape) -> Array:
    share = as_dtype(g, FLOAT32) / max(math.prod(shape[axis] for axis in axes), 1)
    return as_dtype(share, g.dtype).broadcast_to(shape)


def _extreme_grad(g: Array, x: Array, y: Array, axes: Shape) -> Array:
    hits = (x == y) | (x != x)
    share = as_dtype(g, FLOAT32) / hits.sum(axes, keepdims=True).astype(FLOAT32)
    return select(hits, as_dtype(share, g.dtype), 0)


# Each rule maps the gradient g of y = op(x, axes) to the gradient of x, which has `shape`. g and y
# keep the reduced axes. Counts are float32, because 16 bits cannot hold them.
REDUCTIONS: dict[ReduceOp, Rule] = {
    ReduceOp.sum: lambda g, shape: g.broadcast_to(shape),
    ReduceOp.mean: _mean_grad,
    ReduceOp.max: _extreme_grad,
    ReduceOp.min: _extreme_grad,
}


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum a gradient over the axes that an array of this shape was broadcast along."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    return g.sum([at for at, n in enumerate(padded) if n != g.shape[at]]).reshape(shape)
