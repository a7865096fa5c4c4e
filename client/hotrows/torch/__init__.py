"""This package has PyTorch layers backed by hotrows tables, and the optimizer that trains them."""

try:
    import torch as _  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "hotrows.torch needs PyTorch: pip install torch", name="torch"
    ) from None

from hotrows.torch._embedding import Embedding
from hotrows.torch._embedding_bag import EmbeddingBag
from hotrows.torch._layer import fetch
from hotrows.torch._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "fetch"]
