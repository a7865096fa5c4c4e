"""This module defines `Embedding`, the counterpart of `nn.Embedding` for a hotrows table."""

import warnings
from typing import Any

import torch

from hotrows import ReadResult, Table
from hotrows.torch._gradients import RowSelection
from hotrows.torch._inputs import flat_ids, is_key
from hotrows.torch._layer import PlannedRead, TableLayer, read, takes_table, tensor_of


class Embedding(TableLayer):
    """This layer works like `torch.nn.Embedding`, but its rows are in `table`.

    `hotrows.torch.Optimizer` trains the rows. Gradients are always sparse, whatever `sparse` says.
    `max_norm` and `scale_grad_by_freq` are rejected.
    """

    @takes_table
    def __init__(
        self,
        table: Table,
        *,
        padding_idx: int | str | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(table, padding_idx, max_norm, scale_grad_by_freq, device, dtype)
        padding = self.padding_idx
        if self.num_embeddings is not None and padding is not None and table[padding].any():
            warnings.warn(
                f"padding reads as row {padding} of table {table.name!r}, which is not zeros as in "
                f"a new nn.Embedding; for that, call table.put({padding}, [0] * "
                f"{self.embedding_dim}) first",
                stacklevel=3,
            )

    def forward(self, input: Any) -> torch.Tensor:
        """Return a row for each id: a tensor of shape `input.shape + (embedding_dim,)`."""
        return read([(self, input)])[0]

    def _plan_read(self, input: Any) -> PlannedRead:
        ids, shape = flat_ids(input, self._strings)
        selection = RowSelection(self.table.name, ids, self.padding_idx)

        def finish(result: ReadResult) -> torch.Tensor:
            rows = tensor_of(result.rows)
            if self.num_embeddings is None and self.padding_idx is not None:
                # As in torch, the padding row reads as zeros until it is set.
                padding = is_key(ids, self.padding_idx).to(rows.device)
                rows.masked_fill_((padding & ~tensor_of(result.found))[:, None], 0)
            rows = rows.to(self._device_for(ids), self._anchor.dtype)
            return self._attach(selection, rows).view(*shape, self.embedding_dim)

        return PlannedRead(selection, finish)
