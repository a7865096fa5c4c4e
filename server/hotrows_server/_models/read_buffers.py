"""This module allocates the device arrays that read ops fill as inputs of a dense op or a model."""

import itertools
from collections.abc import Sequence

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOATS
from hotrows_server.dense._array import Array, empty
from hotrows_server.dense._backends import Backend
from hotrows_server.dense._backends.kernel_args import View

# This is the shape and the dtype code of each read op's rows, as `Reads.results` returns them.
ReadShapes = Sequence[tuple[list[int], int]]


def stacked_shape(shapes: ReadShapes, numbers: range) -> tuple[int, int, int]:
    """Validate the ops of a Stack, and return its shape, [batch, ops, dim]."""
    if not numbers:
        raise InvalidRequest("a Stack needs at least one op")
    first, dtype = shapes[numbers[0]]
    batch = 1
    for at, (shape, code) in enumerate(shapes[number] for number in numbers):
        if len(shape) > 2:
            raise InvalidRequest(
                f"op {at} of the Stack gives shape {tuple(shape)}, not [batch, dim]; use flat ids, "
                "or a Pool"
            )
        if shape[-1] != first[-1] or code != dtype:
            raise InvalidRequest(
                f"op {at} of the Stack gives {FLOATS[code]} rows of dim {shape[-1]}, but op 0 "
                f"gives {FLOATS[dtype]} of dim {first[-1]}; they must be alike"
            )
        if (rows := _batch(shape)) != 1 and batch not in (1, rows):
            raise InvalidRequest(
                f"op {at} of the Stack gives {rows:,} rows, but an earlier one gives {batch:,}; "
                "each must give as many, or one"
            )
        batch = batch if rows == 1 else rows
    return batch, len(numbers), first[-1]


def _batch(shape: list[int]) -> int:
    return shape[0] if len(shape) == 2 else 1


class ReadBuffers:
    """`ReadBuffers` holds the arrays that the read ops of one request write their rows to.

    Call `allocate` for every input, run the reads into `targets()`, and then call
    `broadcast_single_rows`.
    """

    def __init__(self, backend: Backend, shapes: ReadShapes) -> None:
        self._backend, self._shapes = backend, shapes
        self._rows: dict[int, Array] = {}
        self._repeats: list[tuple[Array, Array]] = []

    def allocate(self, source: int | range) -> Array:
        """Return the array for one read op, or for the range of read ops in a Stack."""
        if isinstance(source, int):
            shape, dtype = self._shapes[source]
            self._rows[source] = rows = empty(self._backend, tuple(shape), FLOATS[dtype])
            return rows
        batch, ops, dim = stacked_shape(self._shapes, source)
        floats = FLOATS[self._shapes[source[0]][1]]
        # The ops are the outermost axis, because each read writes its rows contiguously.
        stack = empty(self._backend, (ops, batch, dim), floats)
        for full_batch, group in itertools.groupby(
            source, lambda number: _batch(self._shapes[number][0]) == batch
        ):
            numbers = list(group)
            part = stack[numbers[0] - source.start : numbers[-1] + 1 - source.start]
            if not full_batch:
                self._repeats.append((part, empty(self._backend, (len(numbers), 1, dim), floats)))
                part = self._repeats[-1][1]
            self._rows |= {number: part[at] for at, number in enumerate(numbers)}
        return stack.permute(1, 0, 2)

    def targets(self) -> list[View]:
        """Return the view that each read op writes to."""
        return [self._rows[number]._view for number in range(len(self._shapes))]

    def broadcast_single_rows(self) -> None:
        """Repeat across the batch the row of each Stack op that gave only one row."""
        for to, row in self._repeats:
            to[...] = row


def addresses(targets: Sequence[View]) -> list[int]:
    """Return the memory address of each view, for `Reads.run`."""
    return [buffer.address + at * FLOATS[code].itemsize for buffer, at, code, _, _ in targets]
