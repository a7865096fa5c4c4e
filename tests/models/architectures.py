"""This module defines typical torch models, and exports them to ONNX."""

import contextlib
import io
import itertools
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*(m for a, b in pairs for m in (nn.Linear(a, b), nn.ReLU())))[:-1]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


class DLRM(nn.Module):
    """This is a DLRM. `pairs` selects how the products below the diagonal are gathered."""

    def __init__(self, pairs="buffer", tables=5, dim=8):
        super().__init__()
        self.pairs, self.tables, self.dim = pairs, tables, dim
        self.register_buffer("below", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom, self.top = mlp(13, 32, dim), mlp(dim + self.below.shape[1], 32, 16, 1)

    def forward(self, dense, sparse):
        x = self.bottom(dense)
        z = torch.cat([x.unsqueeze(1), sparse], 1)
        products, n = torch.bmm(z, z.transpose(1, 2)), self.tables + 1
        if self.pairs == "buffer":
            picked = products[:, self.below[0], self.below[1]]
        elif self.pairs == "lists":
            rows = torch.tensor([i for i in range(n) for _ in range(i)])
            picked = products[:, rows, torch.tensor([j for i in range(n) for j in range(i)])]
        elif self.pairs == "flat":
            picked = products.flatten(1).index_select(1, self.below[0] * n + self.below[1])
        else:
            rows, columns = torch.triu_indices(n, n, 1)
            picked = products[:, rows, columns]
        return torch.sigmoid(self.top(torch.cat([x, picked], 1))).squeeze(1)

    def inputs(self, rng, batch):
        return {
            "dense": normal(rng, batch, 13),
            "sparse": normal(rng, batch, self.tables, self.dim),
        }


class DCN(nn.Module):
    """This is DCN-v2, with a full cross layer, a mixture of low-rank ones, and a deep part."""

    def __init__(self, width=13 + 4 * 8, rank=6, experts=3):
        super().__init__()
        self.full, self.gate = nn.Linear(width, width), nn.Linear(width, experts)
        self.down = nn.Parameter(torch.randn(experts, width, rank) / 8)
        self.up = nn.Parameter(torch.randn(experts, rank, width) / 8)
        self.deep = nn.Sequential(
            nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 16)
        )
        self.deep[1].running_mean.normal_()
        self.deep[1].running_var.uniform_(0.5, 2)
        self.head = nn.Linear(width + 16, 1)

    def forward(self, dense, sparse):
        first = torch.cat([dense, sparse.view(sparse.size(0), -1)], 1)
        x = first * self.full(first) + first
        low = torch.tanh(torch.einsum("bw,ewr->ber", x, self.down))
        mixed = torch.einsum("ber,erw->bew", low, self.up) * self.gate(x).softmax(1)[..., None]
        x = first * mixed.sum(1) + x
        return torch.sigmoid(self.head(torch.cat([x, F.leaky_relu(self.deep(first))], 1)))

    def inputs(self, rng, batch):
        return {"dense": normal(rng, batch, 13), "sparse": normal(rng, batch, 4, 8)}


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.country, self.genres = nn.Embedding(20, 4), nn.Embedding(10, 4, padding_idx=0)
        self.user, self.item = mlp(12, 32, 16), mlp(12, 32, 16)

    def forward(self, user, country, item, genres):
        real = (genres != 0).unsqueeze(-1).float()
        pooled = (self.genres(genres) * real).sum(1) / real.sum(1).clamp(min=1)
        u = self.user(torch.cat([user, self.country(country)], 1))
        v = self.item(torch.cat([item, pooled], 1))
        logits = F.normalize(u, dim=1) @ F.normalize(v, dim=1).T / 0.2
        return F.cosine_similarity(u, v), F.log_softmax(logits, 1)

    def inputs(self, rng, batch):
        return {
            "user": normal(rng, batch, 8),
            "country": rng.integers(20, size=batch),
            "item": normal(rng, batch, 8),
            "genres": rng.integers(10, size=(batch, 3)),
        }


class Transformer(nn.Module):
    """This model uses torch's three attention APIs, with padding masks and causal masks."""

    def __init__(self, dim=16, heads=2, length=6):
        super().__init__()
        self.dim, self.heads, self.length = dim, heads, length
        self.positions = nn.Embedding(32, dim)
        self.layer = nn.TransformerEncoderLayer(dim, heads, 32, activation="gelu", batch_first=True)
        self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.qkv, self.norm = nn.Linear(dim, 3 * dim), nn.LayerNorm(dim, eps=1e-12)
        self.out = nn.Sequential(nn.Linear(dim, 32), nn.GELU("tanh"), nn.Linear(32, 3))

    def forward(self, history, padding):
        batch, length, _ = history.shape
        x = history + self.positions(torch.arange(length))
        x = self.layer(x, src_key_padding_mask=padding)
        future = torch.ones(length, length).triu(1).bool()
        x = x + self.attention(x, x, x, attn_mask=future)[0]
        q, k, v = (
            each.view(batch, length, self.heads, -1).transpose(1, 2)
            for each in self.qkv(x).chunk(3, -1)
        )
        lowest = torch.finfo(torch.float32).min
        scores = q @ k.transpose(-1, -2) + padding[:, None, None].float() * lowest
        attended = scores.masked_fill(future, -1e9).softmax(-1) @ v
        attended = attended + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        attended = attended + F.scaled_dot_product_attention(q, k, v, ~padding[:, None, None])
        return self.out(self.norm(x + attended.transpose(1, 2).reshape(batch, length, -1))[:, -1])

    def inputs(self, rng, batch):
        lengths = rng.integers(1, self.length + 1, (batch, 1))
        return {
            "history": normal(rng, batch, self.length, self.dim),
            "padding": np.arange(self.length) >= lengths,
        }


class PlainTransformer(Transformer):
    """This model avoids torch's attention, which the older exporter cannot write at opset 13."""

    def forward(self, history, padding):
        x = self.norm(history)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.transpose(1, 2) / self.dim**0.5).masked_fill(padding[:, None], -torch.inf)
        return self.out(F.gelu(self.norm(x + scores.softmax(-1) @ v)).mean(1))


def export(model, inputs, path, *, dynamo, opset=None, **options):
    """Write a file whose batch size is dynamic, and return its path."""
    if dynamo:
        batch = torch.export.Dim("batch")
        options |= {"dynamic_shapes": [{0: batch} for _ in inputs], "verbose": False}
    else:
        options |= {"dynamic_axes": {name: {0: "batch"} for name in inputs}}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            model.eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            opset_version=opset,
            dynamo=dynamo,
            **options,
        )
    return path
