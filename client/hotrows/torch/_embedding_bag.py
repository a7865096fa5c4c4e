"""This module defines `EmbeddingBag`, the counterpart of `nn.EmbeddingBag` for a hotrows table."""

from typing import Any

import torch

from hotrows import InvalidRequest, ReadResult, Table
from hotrows._common.formatting import brief
from hotrows._common.ops import Mode
from hotrows.torch._gradients import RowSelection
from hotrows.torch._inputs import Bags, flat_bags
from hotrows.torch._layer import PlannedRead, TableLayer, read, takes_table, tensor_of


class EmbeddingBag(TableLayer):
    """This layer works like `torch.nn.EmbeddingBag`, but its rows are in `table`.

    `hotrows.torch.Optimizer` trains the rows. Gradients are always sparse, whatever `sparse` says.
    `max_norm` and `scale_grad_by_freq` are rejected.
    """

    @takes_table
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
        return read([(self, input, offsets, per_sample_weights)])[0]

    def _plan_read(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> PlannedRead:
        if per_sample_weights is not None and self.mode != "sum":
            raise InvalidRequest(f"per_sample_weights need mode 'sum', not {self.mode!r}")
        bags = flat_bags(
            input, offsets, per_sample_weights, self.include_last_offset, self._strings
        )
        # The gradients of max pooling and of the weights depend on the individual rows, which a
        # `Pool` does not return. In those cases, look the rows up and pool them in torch.
        trains_weights = bags.weights is not None and bags.weights.requires_grad
        if trains_weights or (self.mode == "max" and self._is_training_table):
            return self._pool_in_torch(bags.without(self.padding_idx))
        padding = self.padding_idx
        # String padding is removed here, and not passed as `padding_id`.
        if isinstance(padding, str):
            bags, padding = bags.without(padding), None
        selection = RowSelection(
            self.table.name, bags.ids, padding, bags.lengths, self.mode, bags.weights
        )

        def finish(result: ReadResult) -> torch.Tensor:
            rows = tensor_of(result.rows).to(self._device_for(bags.ids), self._anchor.dtype)
            return self._attach(selection, rows)

        return PlannedRead(selection, finish)

    def _pool_in_torch(self, bags: Bags) -> PlannedRead:
        device = self._device_for(bags.ids)
        selection = RowSelection(self.table.name, bags.ids)

        def finish(result: ReadResult) -> torch.Tensor:
            pooled = torch.nn.functional.embedding_bag(
                torch.arange(len(bags.ids), device=device),
                self._attach(selection, tensor_of(result.rows).to(device)),
                torch.from_numpy(bags.lengths.cumsum() - bags.lengths).to(device),
                mode=self.mode,
                per_sample_weights=None if bags.weights is None else bags.weights.to(device),
            )
            return pooled.to(self._anchor.dtype)

        return PlannedRead(selection, finish)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
