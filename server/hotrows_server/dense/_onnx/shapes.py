"""Ops that move values and change none."""

import math

from hotrows import InvalidRequest
from hotrows_server.dense import _layout
from hotrows_server.dense._array import Array
from hotrows_server.dense._onnx.table import OFF, Flag, Host, Ints, listed, op


@op("Identity")
def _identity(x: Array) -> Array:
    return x


@op("Reshape")
def _reshape(x: Array, shape: Host, *, allowzero: Flag = OFF) -> Array:
    wanted = listed("the shape", shape)
    if not allowzero:
        if 0 in wanted[x.ndim :]:
            raise InvalidRequest(f"a 0 in {wanted} keeps an extent that shape {x.shape} lacks")
        # A -1 is worked out from the other extents, since one that is kept may be 0.
        others = tuple(n for at, n in enumerate(x.shape) if wanted[at : at + 1] != (0,))
        given = iter(
            _layout.completed(tuple(filter(None, wanted)), others)
            if -1 in wanted
            else filter(None, wanted)
        )
        wanted = tuple(next(given) if extent else x.shape[at] for at, extent in enumerate(wanted))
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
def _expand(x: Array, shape: Host) -> Array:
    return x.broadcast_to(_layout.common_shape(x.shape, listed("the shape", shape)))


@op("Slice")
def _slice(
    x: Array, starts: Host, ends: Host, axes: Host | None = None, steps: Host | None = None
) -> Array:
    first, last = listed("the starts", starts), listed("the ends", ends)
    along = range(len(first)) if axes is None else listed("the axes", axes)
    by = (1,) * len(first) if steps is None else listed("the steps", steps)
    if not len(first) == len(last) == len(along) == len(by):
        raise InvalidRequest("the starts, ends, axes and steps must be equally many")
    if 0 in by:
        raise InvalidRequest("a step cannot be 0")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(_layout.axes(along, x.ndim), first, last, by, strict=True):
        # Going backwards from before the first value, ONNX starts at it, and Python takes nothing.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@op("Gather")
def _gather(x: Array, indices: Host, *, axis: int = 0) -> Array:
    return x.take(indices, axis)


@op("Concat")
def _concat(first: Array, *others: Array, axis: int) -> Array:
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
