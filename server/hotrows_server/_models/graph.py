"""This module defines a model's graph, independently of ONNX's protobuf messages.

A value, which is an edge of the graph, is identified by an integer. Labels are only for error
messages.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotrows_server.dense._onnx import Op


class Port(NamedTuple):
    """A `Port` is a declared input or output of a model.

    Each axis is a fixed extent, the name of a dynamic axis, or None for an unnamed dynamic axis.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None  # None if even the rank is unknown.


@dataclass(eq=False)
class Node:
    """A `Node` applies an op to input values. An omitted optional input is None."""

    op: Op
    inputs: list[int | None]
    outputs: list[int]
    attributes: dict[str, Any]
    label: str  # The node's name in error messages.

    @property
    def reads(self) -> list[int]:
        return [value for value in self.inputs if value is not None]

    def input(self, at: int) -> int | None:
        return self.inputs[at] if at < len(self.inputs) else None


@dataclass
class Graph:
    """A `Graph` holds a model's nodes in topological order, with its constants and ports."""

    nodes: list[Node] = field(default_factory=list)
    inputs: dict[int, Port] = field(default_factory=dict)
    outputs: list[tuple[int, Port]] = field(default_factory=list)
    constants: dict[int, NDArray[Any]] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)  # The quoted name of each value.
    dtypes: list[np.dtype[Any]] = field(default_factory=list)

    def add_value(self, label: str, dtype: np.dtype[Any]) -> int:
        self.labels.append(label)
        self.dtypes.append(dtype)
        return len(self.labels) - 1

    def add_constant(self, label: str, values: NDArray[Any]) -> int:
        self.constants[value := self.add_value(label, values.dtype)] = values
        return value

    def constant_value(self, value: int | None) -> NDArray[Any] | None:
        return None if value is None else self.constants.get(value)

    def consumers(self) -> defaultdict[int, list[Node | None]]:
        """Return the nodes that read each value, once per use. None stands for a graph output."""
        found: defaultdict[int, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.reads:
                found[value].append(node)
        for value, _ in self.outputs:
            found[value].append(None)
        return found

    def prune(self) -> None:
        """Drop the nodes and constants that no output needs."""
        needed, kept = {value for value, _ in self.outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {key: each for key, each in self.constants.items() if key in needed}
