"""The table of ops, by their ONNX names. `compute`, layers and models all run through it."""

from hotrows_server.dense._onnx import (  # noqa: F401 (importing a module registers its ops)
    activations,
    arithmetic,
    attention,
    einsum,
    gathers,
    generators,
    networks,
    norms,
    reductions,
    scatters,
    shapes,
)
from hotrows_server.dense._onnx.registry import OPS, Op, find

__all__ = ["OPS", "Op", "find"]
