"""This module implements the activations that are not a single elementwise op.

Those that take several steps mostly compute in float32.
"""

from hotrows import InvalidRequest
from hotrows._common.dtypes import BOOL, FLOAT32
from hotrows._common.formatting import brief
from hotrows_server.dense import _elementwise, _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._backends.kernel_args import MapOp
from hotrows_server.dense._onnx.arithmetic import to_float32
from hotrows_server.dense._onnx.registry import HostArray, as_item, op
from hotrows_server.dense._operands import as_dtype, operand, require_floats


def _log1p(x: Array) -> Array:
    """Return log(1 + x). A small x uses a two-term series, since adding 1 loses its digits."""
    return select(x < 2**-8, x * (1 - x / 2), (x + 1).log())


@op("Gelu")
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise InvalidRequest(f"approximate must be 'none' or 'tanh', not {brief(approximate)}")
    return _elementwise.unary(MapOp.gelu if approximate == "none" else MapOp.gelu_tanh, x)


@op("Softmax")
def _softmax(x: Array, *, axis: int = -1) -> Array:
    along, wide = _layout.axis(axis, x.ndim), to_float32(x)
    if not x.size:
        return x
    powers = (wide - wide.max(along, keepdims=True)).exp()
    powers /= powers.sum(along, keepdims=True)
    return as_dtype(powers, x.dtype)


@op("LogSoftmax")
def _log_softmax(x: Array, *, axis: int = -1) -> Array:
    along, wide = _layout.axis(axis, x.ndim), to_float32(x)
    if not x.size:
        return x
    shifted = wide - wide.max(along, keepdims=True)
    # The maximum contributes exactly 1 to the sum. Leaving that 1 out, and using log1p, keeps the
    # precision of a probability that is close to 1.
    highest = shifted == 0
    others = select(highest, 0, shifted.exp()).sum(along, keepdims=True)
    shifted -= _log1p(others + (highest.sum(along, keepdims=True) - 1).astype(FLOAT32))
    return as_dtype(shifted, x.dtype)


@op("LeakyRelu")
def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    scaled = require_floats("it", x) * alpha
    return x.maximum(scaled) if 0 < alpha <= 1 else select(x < 0, scaled, x)


@op("PRelu")
def _parametric_relu(x: Array, slope: Array) -> Array:
    return select(x < 0, x * operand(x, slope).broadcast_to(x.shape), x)


@op("Elu")
def _elu(x: Array, *, alpha: float = 1.0) -> Array:
    wide = to_float32(x)
    return as_dtype(select(wide < 0, (wide.exp() - 1) * alpha, wide), x.dtype)


@op("Selu")
def _selu(
    x: Array, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Array:
    return as_dtype(_elu(to_float32(x), alpha=alpha) * gamma, x.dtype)


@op("Softplus")
def _softplus(x: Array) -> Array:
    wide = to_float32(x)
    return as_dtype(wide.relu() + _log1p((-abs(wide)).exp()), x.dtype)


@op("Mish")
def _mish(x: Array) -> Array:
    return x * _softplus(x).tanh()


@op("HardSigmoid")
def _hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return as_dtype((to_float32(x) * alpha + beta).relu().minimum(1), x.dtype)


@op("HardSwish")
def _hard_swish(x: Array) -> Array:
    return x * _hard_sigmoid(x, alpha=1 / 6)


@op("Swish")
def _swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * (x if alpha == 1 else require_floats("it", x) * alpha).sigmoid()


@op("Dropout", outputs=2)
def _dropout(
    x: Array,
    ratio: HostArray | None = None,
    training_mode: HostArray | None = None,
    *,
    seed: int = 0,
    num_outputs: int = 1,
) -> tuple[Array, ...]:
    training = training_mode is not None and as_item("training_mode", training_mode)
    if training and (ratio is None or as_item("the ratio", ratio)):
        raise InvalidRequest("it drops nothing at random; export the model after calling eval()")
    if num_outputs == 1:
        return (x,)
    kept = x._empty((), BOOL)
    kept.fill(True)
    return x, kept.broadcast_to(x.shape)
