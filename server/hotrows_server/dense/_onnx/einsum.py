"""This module implements Einsum as a chain of matmuls, from left to right."""

import math
import re
from collections import Counter

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server.dense._array import Array
from hotrows_server.dense._layout import MAX_RANK
from hotrows_server.dense._matmul import matmul
from hotrows_server.dense._onnx.reductions import reduce_sum
from hotrows_server.dense._onnx.registry import op
from hotrows_server.dense._operands import is_float, operand

_TERM = re.compile(rf"([A-Za-z]{{0,{MAX_RANK}}})(?:(\.\.\.)([A-Za-z]{{0,{MAX_RANK}}}))?")
_ELLIPSIS_LABELS = "".join(map(chr, range(MAX_RANK)))  # These label the axes that "..." stands for.


def _labels(term: str, unnamed: int) -> str:
    if not (match := _TERM.fullmatch(term)):
        raise InvalidRequest(f"{brief(term)} is not a letter for each axis, with ... at most once")
    return f"{match[1]}{_ELLIPSIS_LABELS[MAX_RANK - unnamed :]}{match[3]}" if match[2] else term


def _parsed(equation: str, arrays: tuple[Array, ...]) -> tuple[list[str], str]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(arrays):
        raise InvalidRequest(f"{brief(equation)} is not an equation for {len(arrays)} inputs")
    inputs = []
    for term, x in zip(left.split(","), arrays, strict=True):
        inputs.append(labels := _labels(term, max(x.ndim - len(term) + 3, 0)))
        if len(labels) != x.ndim:
            raise InvalidRequest(f"{brief(term)} does not suit shape {x.shape}")
    counts = Counter("".join(inputs))
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    output = _labels(right, len(counts.keys() & set(_ELLIPSIS_LABELS)))
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise InvalidRequest(f"the result, {brief(right)}, must name the inputs' axes, once each")
    return inputs, output


def _permuted(x: Array, labels: str, wanted: str) -> Array:
    return x.permute([labels.index(label) for label in wanted])


def _sum_unneeded(x: Array, labels: str, needed: str) -> tuple[Array, str]:
    """Sum over the axes whose labels are not in `needed`."""
    over = tuple(at for at, label in enumerate(labels) if label not in needed)
    kept = "".join(label for label in labels if label in needed)
    return reduce_sum(x, over, False) if over else x, kept


def _view_by_label(x: Array, labels: str, extents: dict[str, int]) -> tuple[Array, str]:
    """Return a view with one axis per label. Repeated labels give a diagonal; 1s broadcast."""
    strides = dict.fromkeys(labels, 0)
    for label, extent, stride in zip(labels, *x._view[3:], strict=True):
        strides[label] += stride if extent > 1 else 0
    shape = tuple(extents[label] for label in strides)
    return x._strided(shape, tuple(strides.values())), "".join(strides)


@op("Einsum")
def _einsum(first: Array, *others: Array, equation: str) -> Array:
    if first.dtype.kind == "b":
        raise InvalidRequest("it takes numbers, not bool")
    arrays = (first, *(operand(first, each) for each in others))
    inputs, output = _parsed(equation, arrays)
    extents: dict[str, int] = {}
    for labels, x in zip(inputs, arrays, strict=True):
        for label, extent in zip(labels, x.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                shapes = brief([each.shape for each in arrays])
                raise InvalidRequest(f"shapes {shapes} do not suit {brief(equation)}")

    def stacked(x: Array, labels: str, *groups: str) -> Array:
        sizes = [math.prod(extents[label] for label in group) for group in groups]
        return _permuted(x, labels, "".join(groups)).reshape(sizes)

    last_uses = {label: at for at, labels in enumerate([*inputs, output]) for label in labels}
    # `a` is the product so far and `b` the next input. `of_a` and `of_b` label their axes.
    a, of_a = _view_by_label(first, inputs[0], extents)
    for at in range(1, len(arrays)):
        later = "".join(label for label, last in last_uses.items() if last > at)
        b, of_b = _sum_unneeded(*_view_by_label(arrays[at], inputs[at], extents), of_a + later)
        a, of_a = _sum_unneeded(a, of_a, of_b + later)
        batch = "".join(label for label in of_a if label in of_b and label in later)
        inner = "".join(label for label in of_a if label not in later)
        rows = "".join(label for label in of_a if label not in of_b)
        columns = "".join(label for label in of_b if label not in of_a)
        a, b = stacked(a, of_a, batch, rows, inner), stacked(b, of_b, batch, inner, columns)
        ab = matmul(a, b) if is_float(a) else reduce_sum(a[..., None] * b[:, None], (2,), False)
        of_a = batch + rows + columns
        a = ab.reshape([extents[label] for label in of_a])
    return _permuted(*_sum_unneeded(a, of_a, output), output)
