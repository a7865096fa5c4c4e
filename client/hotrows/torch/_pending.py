"""This module keeps the gradients that have reached a layer since its last step."""

import warnings
from typing import Any

import torch

from hotrows.torch._gradients import Gradient
from hotrows.torch._scalers import scaler_in_use

# A warning is given after this many backward passes without a step. The second limit is higher than
# almost any program's gradient accumulation.
_PASSES_WITHOUT_OPTIMIZER, _PASSES_WITHOUT_STEP = 5, 1000


class Pending:
    """A `Pending` holds one layer's gradients until they are applied or discarded."""

    def __init__(self, table: str) -> None:
        self.table = table
        self.gradients: list[Gradient] = []
        self.scaled = False
        self.has_optimizer = False
        self.passes = 0  # Backward passes since the last step, including discarded ones.
        self._last_pass: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts with no gradients, as a copied parameter does. Otherwise they could be
        # applied twice.
        return Pending, (self.table,)

    def add(self, gradient: Gradient) -> None:
        """Keep a gradient of the running backward pass."""
        self.scaled = self.scaled or scaler_in_use()
        self.gradients.append(gradient)
        if (running := torch._C._current_graph_task_id()) == self._last_pass:
            return
        self._last_pass = running
        self.passes += 1
        limit = _PASSES_WITHOUT_STEP if self.has_optimizer else _PASSES_WITHOUT_OPTIMIZER
        if self.passes == limit:
            warnings.warn(
                f"{limit} backward passes have reached table {self.table!r}, and nothing has "
                "applied their gradients; torch's optimizers cannot, so step a "
                "hotrows.torch.Optimizer(model) too, or freeze the layer with "
                "requires_grad_(False)",
                stacklevel=1,
            )

    def discard(self) -> None:
        self.gradients, self.scaled = [], False

    def stepped(self) -> None:
        self.discard()
        self.passes = 0
