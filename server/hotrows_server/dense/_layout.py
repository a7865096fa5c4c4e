"""This module does arithmetic on shapes and strides. Strides count values, not bytes."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from hotrows import InvalidRequest
from hotrows._common.formatting import brief

Shape = tuple[int, ...]
Axes = int | Sequence[int] | None

MAX_RANK = 16
MAX_VALUES = 2**56  # This limit keeps any size in bytes from overflowing.


class BadIndex(InvalidRequest, IndexError):
    """A `BadIndex` is also an IndexError, which code written for NumPy expects."""


def integers(what: str, value: Any) -> Shape:
    """Validate an integer or a sequence of integers, and return a tuple."""
    try:
        many = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
        return tuple(map(operator.index, value if many else (value,)))
    except TypeError:
        raise InvalidRequest(f"{what} must be integers, not {brief(value)}") from None


def unpacked(what: str, arguments: tuple[Any, ...]) -> Shape:
    """Validate integers that are passed as separate arguments or as one sequence."""
    return integers(what, arguments[0] if len(arguments) == 1 else arguments)


@functools.lru_cache(maxsize=4096)
def compact_strides(shape: Shape) -> Shape:
    """Validate a shape, and return its row-major strides."""
    if len(shape) > MAX_RANK:
        raise InvalidRequest(f"{len(shape)} axes are over the limit of {MAX_RANK}")
    strides, step = [], 1
    for extent in reversed(shape):
        if extent < 0:
            raise InvalidRequest(f"shape {shape} has a negative extent")
        strides.append(step)
        step *= extent or 1
    if step > MAX_VALUES:
        raise InvalidRequest(f"shape {shape} is over the limit of 2^56 values")
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=4096)
def is_compact(shape: Shape, strides: Shape, order: Shape | None = None) -> bool:
    wanted = compact_strides(shape) if order is None else strides_in_order(shape, order)
    return (
        strides == wanted
        or 0 in shape
        or all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))
    )


@functools.lru_cache(maxsize=4096)
def strides_in_order(shape: Shape, order: Shape) -> Shape:
    """Return contiguous strides for this order of the axes, which lists the outermost first."""
    nested = dict(zip(order, compact_strides(tuple(shape[axis] for axis in order)), strict=True))
    return tuple(nested[axis] for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def strides_like(shape: Shape, strides: Shape) -> Shape:
    """Return contiguous strides that have the same axis order as `strides`."""
    if strides == (compact := compact_strides(shape)) or 0 in strides:
        return compact
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    return strides_in_order(shape, tuple(order))


def axis(value: Any, rank: int) -> int:
    (plain,) = axes(integers("an axis", (value,)), rank)
    return plain


def axes(value: Axes, rank: int) -> Shape:
    """Validate distinct axes, and return them as non-negative numbers. None means all axes."""
    if value is None:
        return tuple(range(rank))
    given = integers("axes", value)
    for each in given:
        if not -rank <= each < rank:
            raise BadIndex(f"axis {each} is out of range for an array of {rank} axes")
    plain = tuple(each % rank for each in given)
    if len(set(plain)) < len(plain):
        raise InvalidRequest(f"axes {brief(given)} name an axis twice")
    return plain


@functools.lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    common = shapes[0]
    for shape in shapes[1:]:
        if shape == common or not shape:
            continue
        rank = max(len(shape), len(common))
        pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (common, shape)), strict=True))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise InvalidRequest(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        common = tuple(b if a == 1 else a for a, b in pairs)
    return common


def broadcast_strides(shape: Shape, strides: Shape, to: Shape) -> Shape:
    compact_strides(to)  # This validates the shape.
    added = len(to) - len(shape)
    if added < 0 or any(a not in (1, b) for a, b in zip(shape, to[added:], strict=True)):
        raise InvalidRequest(f"shape {shape} does not broadcast to {to}")
    kept = (s if a == b else 0 for a, b, s in zip(shape, to[added:], strides, strict=True))
    return (0,) * added + tuple(kept)


def resolve_reshape(wanted: Shape, shape: Shape) -> Shape:
    """Return the target shape of a reshape, with an extent of -1 inferred."""
    size, to = math.prod(shape), wanted
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)) > 0:
        to = tuple(size // known if extent == -1 else extent for extent in wanted)
    if math.prod(to) != size or min(to, default=0) < 0:
        raise InvalidRequest(f"shape {shape} cannot be reshaped to {brief(wanted)}")
    return to


def reshaped_strides(shape: Shape, strides: Shape, to: Shape) -> Shape | None:
    """Return the strides of a view with the new shape, or None if the reshape needs a copy."""
    compact = compact_strides(to)
    if is_compact(shape, strides):
        return compact
    # Merge the axes into runs of evenly spaced values, the innermost last. Each new axis must lie
    # within one run.
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent != 1:
            joins = bool(runs) and runs[-1][1] == extent * stride
            runs.append((extent * (runs.pop()[0] if joins else 1), stride))
    result, left, stride = [], 1, 1
    for extent in reversed(to):
        if left == 1 and extent != 1:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))


def sliced(shape: Shape, strides: Shape, key: Any) -> tuple[int, Shape, Shape]:
    """Return the offset, shape and strides that integers, slices, None and ... pick out."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, item in enumerate(items) if item is ...]
    named = sum(item is not None for item in items) - len(dots)
    if len(dots) > 1:
        raise BadIndex("an index can have ... only once")
    if named > len(shape):
        raise BadIndex(f"{named} indices are too many for shape {shape}")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - named)
    offset, axis, kept = 0, 0, []
    for item in items:
        if item is None:
            kept.append((1, 1))
            continue
        extent, stride = shape[axis], strides[axis]
        try:
            if isinstance(item, bool):
                raise TypeError
            picked = range(extent)[item]
        except IndexError:
            raise BadIndex(f"index {item} is out of range for axis {axis} of {extent}") from None
        except (TypeError, ValueError):
            raise BadIndex(
                f"an index must be an integer, a slice with a step other than 0, None or ..., not "
                f"{brief(item)}; for lists of rows use take, and for masks dense.where"
            ) from None
        if isinstance(picked, range):
            kept.append((len(picked), stride * picked.step if len(picked) > 1 else stride))
            picked = picked[0] if picked else 0
        offset += picked * stride
        axis += 1
    result = tuple(extent for extent, _ in kept)
    compact_strides(result)  # This validates the shape.
    return offset, result, tuple(stride for _, stride in kept)
