"""The table of ops, by their ONNX names. `compute`, layers and models all run through it."""

from hotrows_server.dense._onnx import (  # noqa: F401 (they fill it)
    activations,
    arithmetic,
    attention,
    einsum,
    gathers,
    networks,
    norms,
    reductions,
    scatters,
    shapes,
    sources,
)
from hotrows_server.dense._onnx.table import OPS, Op, find

__all__ = ["OPS", "Op", "find"]
