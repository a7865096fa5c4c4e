"""`nn.EmbeddingBag` over a table."""

from typing import Any

import numpy as np
import torch

from hotrows import InvalidRequest, ReadResult, Table
from hotrows._errors import brief
from hotrows._ops import Mode
from hotrows.torch._gradients import Selection
from hotrows.torch._inputs import Ids, Lengths, flat_bags, is_key, select
from hotrows.torch._layer import Call, Layer, fetch, tensor_of


class EmbeddingBag(Layer):
    """As `torch.nn.EmbeddingBag`, with its rows in `table`. `hotrows.torch.Optimizer` trains them.

    Gradients are always sparse, whatever `sparse` says. `max_norm` and `scale_grad_by_freq` are
    refused.
    """

    def __init__(
        self,
        table: Table,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        padding_idx: int | str | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidRequest(f"mode must be one of 'sum', 'mean', 'max', not {brief(mode)}")
        super().__init__(table, padding_idx, max_norm, scale_grad_by_freq, device, dtype)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        """Return a pooled row for each bag.

        Bags are 1-D ids with the `offsets` at which each starts, 2-D ids, a jagged nested tensor
        or a list of lists.
        """
        return fetch([(self, input, offsets, per_sample_weights)])[0]

    def _call(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Call:
        if per_sample_weights is not None and self.mode != "sum":
            raise InvalidRequest(f"per_sample_weights need mode 'sum', not {self.mode!r}")
        ids, lengths, weights = flat_bags(
            input, offsets, per_sample_weights, self.include_last_offset, self._strings
        )
        # These two gradients depend on the rows themselves, which a pool does not return.
        if (self.mode == "max" and self._learns) or (weights is not None and weights.requires_grad):
            return self._pool_here(ids, lengths, weights)
        selection = Selection(self.table.name, ids, self.padding_idx, lengths, self.mode, weights)

        def finish(result: ReadResult) -> torch.Tensor:
            rows = tensor_of(result.rows).to(self._device_for(ids), self._anchor.dtype)
            return self._tie(selection, rows)

        return Call(selection, finish)

    def _pool_here(self, ids: Ids, lengths: Lengths, weights: torch.Tensor | None) -> Call:
        device = self._device_for(ids)
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        if self.padding_idx is not None:
            wanted = ~is_key(ids, self.padding_idx)
            ids = select(ids, wanted)
            weights = None if weights is None else weights[wanted.to(weights.device)]
            bounds = np.concatenate([[0], np.cumsum(wanted.cpu().numpy())])[bounds]
        selection = Selection(self.table.name, ids)

        def finish(result: ReadResult) -> torch.Tensor:
            pooled = torch.nn.functional.embedding_bag(
                torch.arange(len(ids), device=device),
                self._tie(selection, tensor_of(result.rows).to(device)),
                torch.from_numpy(bounds[:-1]).to(device),
                mode=self.mode,
                per_sample_weights=None if weights is None else weights.to(device),
            )
            return pooled.to(self._anchor.dtype)

        return Call(selection, finish)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
