"""This module checks that every op in an ONNX file is supported at the file's opset."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import FunctionProto, ModelProto, NodeProto

from hotrows import InvalidRequest
from hotrows._common.formatting import brief
from hotrows_server.dense._onnx import OPS

_OLDEST_OPSET, _NEWEST_OPSET = 13, 29
_ONNX_DOMAINS = ("", "ai.onnx")
_MAX_NAMED = 256  # This is more ops than ONNX has.
_MAX_CHARACTERS = 3000  # The error message has to fit in a gRPC trailer.
_BAG_HINT = (
    ". torch's nn.EmbeddingBag exports as a loop or a sequence; if the model has one, keep its "
    "table on the server, read it with Pool, and make the pooled rows an input"
)

Functions = Mapping[tuple[str, str, str], FunctionProto]


def functions_of(model: ModelProto) -> Functions:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def callee(node: NodeProto, functions: Functions) -> FunctionProto | None:
    return functions.get((node.domain, node.op_type, node.overload))


def conditional_squeeze(node: NodeProto) -> tuple[NodeProto, NodeProto] | None:
    """Return the Constant and the Squeeze of an If node that does nothing else, or None.

    torch's TorchScript exporter writes `squeeze(axis)` in this form when it does not know the
    extent of the axis.
    """
    branches = {each.name: each.g for each in node.attribute}
    if node.op_type != "If" or branches.keys() != {"then_branch", "else_branch"}:
        return None
    then, otherwise = branches["then_branch"], branches["else_branch"]
    steps = [*then.node[:3], *otherwise.node[:2]]
    kinds = [(each.domain, each.op_type, len(each.input), len(each.output)) for each in steps]
    if kinds != [("", "Constant", 0, 1), ("", "Squeeze", 2, 1), ("", "Identity", 1, 1)]:
        return None
    axes, squeeze, same = steps
    wired = (
        list(squeeze.input) == [*same.input, *axes.output]
        and [each.name for each in then.output] == list(squeeze.output)
        and [each.name for each in otherwise.output] == list(same.output)
    )
    return (axes, squeeze) if wired and len(then.node) == 2 and len(node.input) == 1 else None


def opset_of(scope: ModelProto | FunctionProto) -> int | None:
    return next((each.version for each in scope.opset_import if each.domain in _ONNX_DOMAINS), None)


def _version(name: str, opset: int) -> int | None:
    """Return the opset that last changed an op, or None if it did not exist yet."""
    return onnx.defs.get_schema(name, opset).since_version if onnx.defs.has(name, opset) else None


def _unsupported(node: NodeProto, opset: int | None) -> str | None:
    """Return how an error should name a node's op if it is unsupported, or else None."""
    name = node.op_type
    plain = name if name.isidentifier() and name.isascii() and len(name) <= 80 else brief(name)
    if node.domain not in _ONNX_DOMAINS:
        return f"{plain} (domain {brief(node.domain)})"
    if name not in OPS and name != "Constant" and not conditional_squeeze(node):
        return plain
    if opset is None:
        return f"{plain} (no opset is given)"
    # An op from an older opset is accepted if it is unchanged in the oldest supported opset.
    version = _version(name, opset) if 1 <= opset <= _NEWEST_OPSET else None
    if version is None or version != _version(name, max(opset, _OLDEST_OPSET)):
        return f"{plain} (opset {opset})"
    return None


def _nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _nested_nodes(graph.node)


def check_ops(model: ModelProto, functions: Functions) -> None:
    """Reject a model that has unsupported ops, and name all of them in the error."""
    unsupported, called, opset = set(), set(), opset_of(model)
    pending = [(model.graph.node, opset)]
    while pending:
        nodes, version = pending.pop()
        for node in _nested_nodes(nodes):
            if (function := callee(node, functions)) is None:
                unsupported.add(_unsupported(node, version))
            elif id(function) not in called:
                called.add(id(function))
                pending.append((function.node, opset_of(function) or opset))
    if not (named := sorted(filter(None, unsupported))):
        return
    loops = any(each == "Loop" or "Sequence" in each for each in named)
    shown = named[:_MAX_NAMED]
    while len(listed := ", ".join(shown)) > _MAX_CHARACTERS:
        shown.pop()
    more = len(named) - len(shown)
    raise InvalidRequest(
        f"the model has ops that cannot run: {listed}{f' and {more:,} more' if more else ''}; "
        f"docs/compute.md lists those that can, as of opsets {_OLDEST_OPSET} to {_NEWEST_OPSET}"
        + (_BAG_HINT if loops else "")
    )
