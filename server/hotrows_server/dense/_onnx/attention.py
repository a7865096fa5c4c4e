"""This module implements scaled dot-product attention.

It computes in float32, whatever `softmax_precision` is.
"""

import math

from hotrows import InvalidRequest
from hotrows._common.dtypes import BOOL, INT64
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._onnx.arithmetic import to_float32
from hotrows_server.dense._onnx.generators import iota
from hotrows_server.dense._onnx.registry import OFF, Flag, op
from hotrows_server.dense._onnx.shapes import concat
from hotrows_server.dense._operands import as_dtype, operand


def _split_heads(x: Array, heads: int | None) -> Array:
    """Return [batch, heads, length, size]."""
    if x.ndim == 4 and heads in (None, x.shape[1]):
        return x
    if x.ndim != 3 or heads is None or heads < 1 or x.shape[2] % heads:
        raise InvalidRequest(f"shape {x.shape} is not one of {heads or 'a given number of'} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).permute(0, 2, 1, 3)


def _grouped_matmul(a: Array, b: Array) -> Array:
    """Multiply with grouped heads: each head of `b` is shared by a group of the heads of `a`."""
    batch, heads, length, size = a.shape
    grouped = a.reshape(batch, b.shape[1], heads // b.shape[1] * length, size)
    product = matmul(grouped, to_float32(b))
    return product.reshape(batch, heads, length, b.shape[3])


def _is_padded(mask_length: int, opset: int | None) -> bool:
    """Return whether a mask that is shorter than the keys is padded, rather than broadcast.

    Padding hides the remaining keys. Opset 23 only broadcasts, and opset 24 defines padding for any
    length. `compute` has no opset, so it broadcasts a length of 1 and pads any other.
    """
    return mask_length != 1 if opset is None else opset >= 24


def _masked(scores: Array, mask: Array, opset: int | None) -> Array:
    short = scores.shape[-1] - mask.shape[-1] if mask.ndim else 0
    if short > 0 and _is_padded(mask.shape[-1], opset):
        rest = mask._empty((*mask.shape[:-1], short), mask.dtype)
        rest.fill(False if mask.dtype == BOOL else -math.inf)
        mask = concat(mask, rest, axis=-1)
    if mask.dtype == BOOL:
        return select(mask.broadcast_to(scores.shape), scores, -math.inf)
    return scores + to_float32(mask).broadcast_to(scores.shape)


def _window_masked(scores: Array, past: int, lengths: Array | None, back: int, ahead: int) -> Array:
    """Mask the padding keys, and the keys more than `back` before or `ahead` after each query.

    A distance of -1 means no limit.
    """
    if lengths is None and back == ahead == -1:
        return scores
    batch, _, count, width = scores.shape
    keys, positions = iota(scores, width), iota(scores, count, past)[:, None]
    if lengths is not None:
        lengths = as_dtype(lengths, INT64).reshape(batch, 1, 1, 1)
        positions = positions + (lengths - count)
        scores = select(keys < lengths, scores, -math.inf)
    if back >= 0:
        scores = select(positions - keys <= back, scores, -math.inf)
    return scores if ahead < 0 else select(keys - positions <= ahead, scores, -math.inf)


@op("Attention", outputs=4)
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: Flag = OFF,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    num_outputs: int = 1,
    opset: int | None = None,
) -> tuple[Array, ...]:
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise InvalidRequest("qk_matmul_output_mode must be 0 to 3, and windows' sizes -1 or more")
    queries = _split_heads(q, q_num_heads)
    k, v, past = _split_heads(operand(q, k), kv_num_heads), _split_heads(v, kv_num_heads), 0
    if past_key is not None and past_value is not None and lengths is None:
        k, v = concat(past_key, k, axis=2), concat(past_value, v, axis=2)
        past = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise InvalidRequest("past keys and values come together, and without nonpad_kv_seqlen")
    batch, heads, length, size = queries.shape
    suited = k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (batch, size)
    if not suited or 0 in k.shape[1:] or heads % k.shape[1]:
        raise InvalidRequest(
            f"by head, queries {queries.shape}, keys {k.shape} and values {v.shape} do not agree"
        )

    scaled = to_float32(queries) * (size**-0.5 if scale is None else scale)
    stages = [scores := _grouped_matmul(scaled, k.permute(0, 1, 3, 2))]
    stages.append(scores := (scores / softcap).tanh() * softcap if softcap > 0 else scores)
    scores = scores if mask is None else _masked(scores, mask, opset)
    ahead = 0 if is_causal else right_window_size
    stages.append(scores := _window_masked(scores, past, lengths, left_window_size, ahead))
    # A query whose keys are all masked gets zeros. For any other query the sum is at least 1.
    highest = scores.max(-1, keepdims=True)
    weights = (scores - select(highest == -math.inf, 0, highest)).exp()
    weights /= weights.sum(-1, keepdims=True).maximum(1)
    stages.append(weights)

    out = as_dtype(_grouped_matmul(weights, v), q.dtype)
    if q.ndim == 3:
        out = out.permute(0, 2, 1, 3).reshape(batch, length, heads * v.shape[3])
    if num_outputs < 4:
        return (out, k, v)[:num_outputs]
    return out, k, v, as_dtype(stages[qk_matmul_output_mode], q.dtype)
