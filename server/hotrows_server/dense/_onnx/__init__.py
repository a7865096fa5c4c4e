"""This package implements ONNX's ops. `compute`, layers and models all run their ops through it."""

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
