"""This module exports a chain of layers as an ONNX model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

_OPSET = 19  # This is the first opset in which AveragePool has dilations.


class LayerSpec(NamedTuple):
    """A `LayerSpec` describes one layer as an ONNX op with its weights and attributes."""

    op: str
    weights: Sequence[NDArray[Any]]
    attributes: dict[str, Any]


def chain_to_onnx(
    layers: Sequence[LayerSpec], dtype: np.dtype[Any], shape: Sequence[int | str | None] | None
) -> bytes:
    """Return a model that runs the layers in order. Its input has `shape`, or any if None."""
    layers = layers or [LayerSpec("Identity", [], {})]
    values = ["input", *(f"{at}.output" for at in range(len(layers) - 1)), "output"]
    nodes: list[NodeProto] = []
    tensors: list[TensorProto] = []
    for at, layer in enumerate(layers):
        names = [f"{at}.weight{number}" for number in range(len(layer.weights))]
        tensors += map(numpy_helper.from_array, layer.weights, names)
        # `tf32` is not an ONNX attribute. Omitting it when it is off lets other runtimes load the
        # model.
        attributes = {k: v for k, v in layer.attributes.items() if v or k != "tf32"}
        inputs = [values[at], *names]
        nodes.append(
            helper.make_node(layer.op, inputs, [values[at + 1]], f"layer {at}", **attributes)
        )
    code = helper.np_dtype_to_tensor_dtype(dtype)
    graph = helper.make_graph(
        nodes,
        "Sequential",
        [helper.make_tensor_value_info("input", code, shape)],
        [helper.make_tensor_value_info("output", code, None)],
        tensors,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="hotrows")
    return bytes(model.SerializeToString())
