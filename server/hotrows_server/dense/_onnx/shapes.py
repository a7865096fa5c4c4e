"""This module implements the ONNX ops that rearrange values without changing them."""

import itertools
import math

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array, select
from hotrows_server.dense._onnx.arithmetic import div_rem
from hotrows_server.dense._onnx.gathers import gathered
from hotrows_server.dense._onnx.generators import iota
from hotrows_server.dense._onnx.registry import OFF, ON, Flag, HostInts, Ints, as_ints, as_item, op

_MAX_SPLIT_OUTPUTS = 1024
_PAD_MODES = ("constant", "edge", "reflect", "wrap")


@op("Identity")
def _identity(x: Array) -> Array:
    return x


@op("Reshape")
def _reshape(x: Array, shape: HostInts, *, allowzero: Flag = OFF) -> Array:
    wanted = as_ints("the shape", shape)
    if not allowzero:
        if 0 in wanted[x.ndim :]:
            raise InvalidRequest(f"a 0 in {wanted} keeps an extent that shape {x.shape} lacks")
        given = tuple(filter(None, wanted))
        if -1 in given:  # It is inferred without the extents that a 0 copies, which may be 0.
            others = tuple(n for at, n in enumerate(x.shape) if wanted[at : at + 1] != (0,))
            given = _layout.resolve_reshape(given, others)
        rest = iter(given)
        wanted = tuple(next(rest) if extent else x.shape[at] for at, extent in enumerate(wanted))
    return x.reshape(wanted)


@op("Flatten")
def _flatten(x: Array, *, axis: int = 1) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise InvalidRequest(f"axis {axis} is out of range for an array of {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Transpose")
def _transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(perm)


@op("Expand")
def _expand(x: Array, shape: HostInts) -> Array:
    return x.broadcast_to(_layout.broadcast_shapes(x.shape, as_ints("the shape", shape)))


@op("Slice")
def _slice(
    x: Array,
    starts: HostInts,
    ends: HostInts,
    axes: HostInts | None = None,
    steps: HostInts | None = None,
) -> Array:
    first, last = as_ints("the starts", starts), as_ints("the ends", ends)
    along = range(len(first)) if axes is None else as_ints("the axes", axes)
    by = (1,) * len(first) if steps is None else as_ints("the steps", steps)
    if not len(first) == len(last) == len(along) == len(by):
        raise InvalidRequest("the starts, ends, axes and steps must be equally many")
    if 0 in by:
        raise InvalidRequest("a step cannot be 0")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(_layout.axes(along, x.ndim), first, last, by, strict=True):
        # With a negative step and a start before the first value, ONNX starts at the first value,
        # whereas Python would return an empty slice.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@op("Concat")
def concat(first: Array, *others: Array, axis: int) -> Array:
    along, parts = _layout.axis(axis, first.ndim), (first, *others)
    before, after = first.shape[:along], first.shape[along + 1 :]
    for part in others:
        if (part.ndim, part.shape[:along], part.shape[along + 1 :]) != (first.ndim, before, after):
            raise InvalidRequest(
                f"shapes {first.shape} and {part.shape} differ off axis {axis}, so cannot be joined"
            )
    out = first._empty((*before, sum(part.shape[along] for part in parts), *after), first.dtype)
    start = 0
    for part in parts:
        out[(*(slice(None),) * along, slice(start, start := start + part.shape[along]))] = part
    return out


@op("Unsqueeze")
def _unsqueeze(x: Array, axes: HostInts) -> Array:
    given = as_ints("the axes", axes)
    added = _layout.axes(given, rank := x.ndim + len(given))
    return x._slice(tuple(None if axis in added else slice(None) for axis in range(rank)))


@op("Squeeze")
def _squeeze(x: Array, axes: HostInts | None = None) -> Array:
    ones = tuple(axis for axis, extent in enumerate(x.shape) if extent == 1)
    dropped = ones if axes is None else _layout.axes(as_ints("the axes", axes), x.ndim)
    if not set(dropped) <= set(ones):
        raise InvalidRequest(f"axes {dropped} of shape {x.shape} do not all have an extent of 1")
    return x._slice(tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim)))


@op("Split", outputs=_MAX_SPLIT_OUTPUTS)
def _split(
    x: Array, split: HostInts | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    along = _layout.axis(axis, x.ndim)
    extent = x.shape[along]
    if split is not None:
        sizes = as_ints("the sizes", split, _MAX_SPLIT_OUTPUTS)
    elif num_outputs is not None:
        each = -(-extent // num_outputs)
        sizes = (*[each] * (num_outputs - 1), extent - each * (num_outputs - 1))
    else:
        raise InvalidRequest("give the sizes as an input, or the attribute num_outputs")
    if min(sizes, default=-1) < 0 or sum(sizes) != extent or num_outputs not in (None, len(sizes)):
        raise InvalidRequest(
            f"an axis of {extent} cannot be cut into {num_outputs or len(sizes)} parts of sizes "
            f"{brief(sizes)}"
        )
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[(*[slice(None)] * along, slice(*cut))] for cut in cuts)


@op("Tile")
def _tile(x: Array, repeats: HostInts) -> Array:
    counts = as_ints("the repeats", repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise InvalidRequest(f"shape {x.shape} needs a count for each axis, not {counts}")
    # Each repetition is a broadcast axis just outside the axis that it repeats.
    spread = [
        pair
        for count, extent, stride in zip(counts, *x._view[3:], strict=True)
        for pair in ((count, 0), (extent, stride))
        if pair[0] != 1
    ]
    copies = x._strided(tuple(n for n, _ in spread), tuple(stride for _, stride in spread))
    return copies.reshape([count * extent for count, extent in zip(counts, x.shape, strict=True)])


def _pad_by_gather(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    if not (extent := x.shape[axis]):
        raise InvalidRequest(f"axis {axis} has no values to pad with")
    positions = iota(x, before + extent + after, -before)
    if mode == "edge" or extent == 1:
        return gathered(x, positions.maximum(0).minimum(extent - 1), axis)
    period = extent if mode == "wrap" else 2 * (extent - 1)
    positions = div_rem(positions + before * period, period)[1]
    return gathered(x, positions if mode == "wrap" else positions.minimum(period - positions), axis)


@op("Pad")
def _pad(
    x: Array,
    pads: HostInts,
    value: Array | None = None,
    axes: HostInts | None = None,
    *,
    mode: str = "constant",
) -> Array:
    if mode not in _PAD_MODES:
        raise InvalidRequest(f"mode must be one of {', '.join(_PAD_MODES)}, not {brief(mode)}")
    along = _layout.axes(None if axes is None else as_ints("the axes", axes), x.ndim)
    if len(amounts := as_ints("the pads", pads, 2 * _layout.MAX_RANK)) != 2 * len(along):
        raise InvalidRequest(
            f"pads must be {2 * len(along)} integers, the starts and then the ends, not {amounts}"
        )
    margins = [(0, 0)] * x.ndim
    for axis, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        if (extent := before + x.shape[axis] + after) < 0:
            raise InvalidRequest(f"pads {amounts} crop more than there is of shape {x.shape}")
        kept = slice(max(-before, 0), max(x.shape[axis] + after, 0))  # A negative pad crops.
        x = x[(*[slice(None)] * axis, kept)]
        before = min(max(before, 0), extent)
        margins[axis] = before, extent - before - x.shape[axis]
    if mode != "constant" or not any(map(any, margins)):
        for axis, margin in enumerate(margins):
            x = _pad_by_gather(x, axis, *margin, mode) if any(margin) else x
        return x
    pairs = list(zip(x.shape, margins, strict=True))
    out = x._empty(tuple(extent + sum(margin) for extent, margin in pairs), x.dtype)
    out[...] = False if value is None else value.reshape(())
    out[tuple(slice(before, before + extent) for extent, (before, _) in pairs)] = x
    return out


@op("Trilu")
def _trilu(x: Array, k: HostInts | None = None, *, upper: Flag = ON) -> Array:
    if x.ndim < 2:
        raise InvalidRequest(f"it takes matrices, not shape {x.shape}")
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(as_item("k", k), -rows), columns)
    edge, across = iota(x, rows, diagonal)[:, None], iota(x, columns)
    return select(across >= edge if upper else across <= edge, x, False)
