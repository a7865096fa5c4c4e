"""This module builds a `Graph` from an ONNX file, inlining functions and resolving names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, FunctionProto, NodeProto, ValueInfoProto

from hotrows import InvalidRequest
from hotrows._common.dtypes import FLOAT32, INT64
from hotrows._common.formatting import brief
from hotrows_server._models.graph import Graph, Node, Port
from hotrows_server._models.graph_ops import SQUEEZE_IF, output_dtypes
from hotrows_server._models.load import op_support, parsing
from hotrows_server.dense._errors import error_context
from hotrows_server.dense._layout import compact_strides
from hotrows_server.dense._onnx import OPS

_MAX_NODES = 20_000
_MAX_EDGES = 200_000
_MAX_PORTS = 1024
_MAX_NAME = 256  # This limits the names of inputs, outputs and axes, which are sent in messages.
_MAX_DEPTH = 32
_MAX_INLINED_BYTES = 64 << 20
_MAX_ATTRIBUTE_INTS = 64

# A scope maps a name to its value, to None for an omitted input of a function, or to a string that
# says why the name cannot be read.
_Scope = dict[str, int | str | None]
_Attributes = Mapping[str, AttributeProto]


def _port(info: ValueInfoProto) -> Port:
    if info.type.WhichOneof("value") != "tensor_type":
        raise InvalidRequest("it is not declared as a tensor")
    kind = info.type.tensor_type
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else each.dim_param or None
        for each in kind.shape.dim[:64]
    )
    # This validates the shape.
    compact_strides(tuple(each if isinstance(each, int) else 1 for each in shape))
    if any(isinstance(each, str) and len(each) > _MAX_NAME for each in (info.name, *shape)):
        raise InvalidRequest(f"its name, or an axis's, is over the limit of {_MAX_NAME} characters")
    dtype = parsing.dtype_of(kind.elem_type)
    return Port(info.name, dtype, shape if kind.HasField("shape") else None)


def _to_python(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.INTS if len(attribute.ints) <= _MAX_ATTRIBUTE_INTS:
            return tuple(attribute.ints)
        case AttributeProto.TENSOR:
            return parsing.array_of(attribute.t, brief(attribute.name))
    raise InvalidRequest(
        f"attribute {brief(attribute.name)} is not a number, a string, a tensor or a list of up to "
        f"{_MAX_ATTRIBUTE_INTS} integers"
    )


def _constant(attributes: _Attributes, label: str) -> NDArray[Any]:
    match [(name, each.type, each) for name, each in attributes.items()]:
        case [("value", AttributeProto.TENSOR, given)]:
            return parsing.array_of(given.t, label)
        case [("value_int", AttributeProto.INT, given)]:
            return np.array(given.i, INT64)
        case [("value_ints", AttributeProto.INTS, given)]:
            return np.fromiter(given.ints, INT64)
        case [("value_float", AttributeProto.FLOAT, given)]:
            return np.array(given.f, FLOAT32)
        case [("value_floats", AttributeProto.FLOATS, given)]:
            return np.fromiter(given.floats, FLOAT32)
    raise InvalidRequest(
        "Constant needs one attribute, a tensor or numbers, and not sparse ones; it has "
        f"{brief(list(attributes))}"
    )


def _define(scope: _Scope, name: str, value: int | str | None) -> None:
    if name in scope:
        raise InvalidRequest(f"the name {brief(name)} is given to two values")
    if name:
        scope[name] = value


def _find(scope: _Scope, name: str) -> int | None:
    if name and name not in scope:
        raise InvalidRequest(
            f"{brief(name)} is read before anything makes it: it is undefined, or the nodes are "
            "out of order or in a cycle"
        )
    if isinstance(value := scope.get(name), str):
        raise InvalidRequest(f"{brief(name)} is read, but {value}")
    return value


class _Reader:
    """A `_Reader` appends ONNX nodes to a graph, and limits the graph's size as it grows."""

    def __init__(self, functions: op_support.Functions, opset: int | None) -> None:
        self.graph = Graph()
        self._functions, self._model_opset = functions, opset
        self._nodes = self._edges = self._inlined = 0

    def _count(self, nodes: int, edges: int, inlined: int) -> None:
        self._nodes += nodes
        self._edges += edges
        self._inlined += inlined
        for count, limit, what in (
            (self._nodes, _MAX_NODES, "nodes"),
            (self._edges, _MAX_EDGES, "inputs, outputs and attributes of nodes"),
            (self._inlined, _MAX_INLINED_BYTES, "bytes in calls of functions"),
        ):
            if count > limit:
                raise InvalidRequest(
                    f"the model, with its functions inlined, is over the limit of {limit:,} {what}"
                )

    def read(
        self,
        nodes: Iterable[NodeProto],
        scope: _Scope,
        given: _Attributes,
        depth: int,
        opset: int | None,
    ) -> None:
        """Append nodes to the graph. `given` holds the attributes of the enclosing function."""
        for node in nodes:
            edges = len(node.input) + len(node.output) + len(node.attribute)
            self._count(1, edges, node.ByteSize() if depth else 0)
            attributes = {}
            for each in node.attribute:
                if not each.ref_attr_name:
                    attributes[each.name] = each
                elif each.ref_attr_name in given:
                    attributes[each.name] = given[each.ref_attr_name]
                    self._count(0, 0, attributes[each.name].ByteSize())
            label = f"node {brief(node.name)}" if node.name else f"node {self._nodes - 1}"
            with error_context(label):
                inputs = [_find(scope, name) for name in node.input]
            if (function := op_support.callee(node, self._functions)) is not None:
                outputs = self._call(function, inputs, attributes, depth + 1)
            else:
                with error_context(label):
                    outputs = self._node(node, label, scope, inputs, attributes, opset)
            with error_context(label):
                absent = f"{brief(node.op_type)} gives only {len(outputs)} of its outputs here"
                for at, name in enumerate(node.output):
                    _define(scope, name, outputs[at] if at < len(outputs) else absent)

    def _call(
        self, function: FunctionProto, inputs: list[int | None], given: _Attributes, depth: int
    ) -> list[int | None]:
        label = f"function {brief(function.name)}"
        if depth > _MAX_DEPTH:
            raise InvalidRequest(f"{label} calls itself, or calls nest over {_MAX_DEPTH} deep")
        if len(inputs) > len(function.input):
            raise InvalidRequest(f"{label} takes {len(function.input)} inputs, not {len(inputs)}")
        names = [*function.input, *function.output]
        defaults = function.attribute_proto
        size = sum(map(len, names)) + sum(each.ByteSize() for each in defaults)
        self._count(0, len(names) + len(defaults), size)
        scope: _Scope = {}
        with error_context(label):
            for at, name in enumerate(function.input):
                _define(scope, name, inputs[at] if at < len(inputs) else None)
        attributes = {**{each.name: each for each in defaults}, **given}
        opset = op_support.opset_of(function) or self._model_opset
        self.read(function.node, scope, attributes, depth, opset)
        with error_context(label):
            return [_find(scope, name) for name in function.output]

    def _node(
        self,
        node: NodeProto,
        label: str,
        scope: _Scope,
        inputs: list[int | None],
        given: _Attributes,
        opset: int | None,
    ) -> list[int | None]:
        graph, names = self.graph, list(node.output)
        while names and not names[-1]:
            names.pop()
        if not names:
            raise InvalidRequest(f"{node.op_type} has no output")
        if node.op_type == "Constant":
            return [graph.add_constant(brief(names[0]), _constant(given, brief(names[0])))]
        if squeezing := op_support.conditional_squeeze(node):
            constant, squeeze = squeezing
            axes = _constant({each.name: each for each in constant.attribute}, "of the axes")
            inputs = [_find(scope, squeeze.input[0]), graph.add_constant(label, axes), *inputs]
            op, attributes = SQUEEZE_IF, {}
        else:
            op, attributes = OPS[node.op_type], {name: _to_python(a) for name, a in given.items()}
        count = min(len(names), op.max_outputs)
        if "num_outputs" in op.attributes:
            count = len(names) if op.name == "Split" else count
            if attributes.setdefault("num_outputs", count) != count:
                raise InvalidRequest(f"{op.name} has {count} outputs, but num_outputs disagrees")
        training = attributes.get("training_mode")
        if op.name == "BatchNormalization" and len(names) > 1 and not training:
            raise InvalidRequest(
                "BatchNormalization gives one output without training_mode; export the model after "
                "calling eval()"
            )
        op.check(inputs, attributes, unbounded=True)
        if op.takes_opset:
            attributes["opset"] = opset
        graph.nodes.append(added := Node(op, inputs, [], attributes, label))
        for name, dtype in zip(names, output_dtypes(graph, added, count), strict=False):
            added.outputs.append(graph.add_value(brief(name), dtype))
        return list(added.outputs)


def read(data: bytes) -> Graph:
    model = parsing.parse(data)
    functions, source = op_support.functions_of(model), model.graph
    op_support.check_ops(model, functions)
    if source.sparse_initializer:
        name = brief(source.sparse_initializer[0].values.name)
        raise InvalidRequest(f"tensor {name} is sparse, and only dense ones are read")
    reader = _Reader(functions, opset := op_support.opset_of(model))
    graph = reader.graph
    scope: _Scope = {}
    for tensor in source.initializer:
        label = brief(tensor.name)
        _define(scope, tensor.name, graph.add_constant(label, parsing.array_of(tensor, label)))
    # Older files list their weights among the inputs too.
    inputs = [each for each in source.input if each.name not in scope]
    if not source.output or max(len(inputs), len(source.output)) > _MAX_PORTS:
        raise InvalidRequest(
            f"a model has up to {_MAX_PORTS:,} inputs and 1 to {_MAX_PORTS:,} outputs, not "
            f"{len(inputs):,} and {len(source.output):,}"
        )
    for info in inputs:
        with error_context(f"input {brief(info.name)}"):
            if not (port := _port(info)).name:
                raise InvalidRequest("it has no name")
            graph.inputs[value := graph.add_value(brief(port.name), port.dtype)] = port
            _define(scope, port.name, value)
    reader.read(source.node, scope, {}, 0, opset)
    listed: _Scope = {}
    for info in source.output:
        with error_context(f"output {brief(info.name)}"):
            port = _port(info)
            _define(listed, port.name, None)
            if (found := _find(scope, port.name)) is None:
                raise InvalidRequest("it has no value")
            if graph.dtypes[found] != port.dtype:
                raise InvalidRequest(f"it is declared {port.dtype}, but is {graph.dtypes[found]}")
            graph.outputs.append((found, port))
    return graph
