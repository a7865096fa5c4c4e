"""This module defines the benchmarks' DLRM. As a command, it exports one to the given path."""

import itertools
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

TABLES, DIM, FEATURES = 26, 64, 13


def mlp(*sizes: int) -> Any:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class Dlrm(nn.Module):
    """A `Dlrm` is the dense part of a DLRM: two MLPs and the pairwise products between them."""

    def __init__(self) -> None:
        super().__init__()
        pairs = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.register_buffer("left", pairs[0].clone())
        self.register_buffer("right", pairs[1].clone())
        self.bottom = nn.Sequential(mlp(FEATURES, 512, 256, DIM), nn.ReLU())
        self.top = mlp(DIM + pairs.shape[1], 512, 256, 1)

    def forward(self, dense: Any, sparse: Any) -> Any:
        x = self.bottom(dense)
        return self.score(x, torch.cat([x[:, None], sparse], 1))

    def with_tables(self, tables: list[Any], dense: Any, ids: Any) -> Any:
        """Look rows up and score them in torch's fastest way, which joins the rows in one copy."""
        x = self.bottom(dense)
        rows = (nn.functional.embedding(i, table) for i, table in zip(ids, tables, strict=True))
        return self.score(x, torch.stack([x, *rows], 1))

    def score(self, x: Any, z: Any) -> Any:
        products = torch.bmm(z, z.transpose(1, 2))[:, self.left, self.right]
        return torch.sigmoid(self.top(torch.cat([x, products], 1)))


def export(model: Dlrm, path: Path, dynamo: bool = True) -> None:
    """Write an ONNX file. The exporter without `dynamo` is quicker, and needs no onnxscript."""
    batch = torch.export.Dim("batch")
    shapes = {"dynamic_shapes": ({0: batch}, {0: batch})}
    axes = {"dynamic_axes": {name: {0: "batch"} for name in ("dense", "sparse", "score")}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(2, FEATURES), torch.zeros(2, TABLES, DIM)),
            path,
            input_names=["dense", "sparse"],
            output_names=["score"],
            dynamo=dynamo,
            verbose=False,
            **(shapes if dynamo else axes),
        )


if __name__ == "__main__":
    export(Dlrm().eval(), Path(sys.argv[1]), dynamo=False)
