"""The table of ops, by their ONNX names. `compute` and layers both run through it."""

from hotrows_server.dense._onnx import arithmetic, networks, shapes  # noqa: F401 (they fill it)
from hotrows_server.dense._onnx.table import OPS, Op, find

__all__ = ["OPS", "Op", "find"]
