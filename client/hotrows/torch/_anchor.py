"""This module connects the rows of a hotrows table to autograd and to `nn.Module`.

torch freezes, moves, casts and clears a model through its parameters. Each layer therefore has one
empty parameter, called its anchor, which stands in for the table. The table's real gradients are
kept in the layer's `Pending` until the next step.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from hotrows.torch._gradients import Gradient, RowSelection
from hotrows.torch._pending import Pending

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_RESCALE = frozenset(
    {"mul_", "div_", "clamp_", "clip_", "_foreach_mul_", "_foreach_div_", "_foreach_clamp_min_"}
)
# `zero_grad` calls only these functions on a gradient. Any other call counts as a use of its
# values.
_CLEARING = frozenset({"__get__", "detach_", "requires_grad_", "zero_"})


class _GradSentinel(torch.Tensor):
    """A `_GradSentinel` is an anchor's empty `grad`, which records the operations applied to it.

    An operation such as zeroing or clipping was intended for the table's gradients.
    """

    pending: Pending
    zeroed = used = False

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # This makes `grad.data.div_(2)` visible too.
            return args[0]
        name = getattr(func, "__name__", "")
        for position, given in enumerate((*args, *(kwargs or {}).values())):
            for each in given if isinstance(given, list | tuple) else [given]:
                if isinstance(each, cls):
                    each.used |= name not in _CLEARING
                    if position == 0:
                        each.record(name)
        with torch._C.DisableTorchFunctionSubclass():
            # torch cannot take the max norm of an empty tensor.
            if name == "linalg_vector_norm" and args:
                return args[0].new_zeros(())
            return func(*args, **(kwargs or {}))

    def record(self, name: str) -> None:
        if name == "zero_":
            self.zeroed = True
        # This catches a GradScaler that gc.freeze() has hidden from the heap search.
        elif name == _UNSCALE:
            self.pending.scaled = bool(self.pending.gradients)
        elif name in _RESCALE:
            warnings.warn(
                "clipping or rescaling the gradients of model.parameters() leaves those of hotrows "
                "tables as they are; if that is intended, pass only the other parameters",
                stacklevel=1,
            )


class _TableGradient(torch.autograd.Function):
    """This autograd function passes the rows through, and stores their gradient in the layer."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        layer: "AnchoredModule",
        selection: RowSelection,
        rows: list[torch.Tensor],
    ) -> torch.Tensor:
        ctx.layer, ctx.selection = layer, selection
        # The rows are passed in a list, because a returned input tensor would become a view that
        # forbids in-place ops.
        return rows.pop()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if _accumulates(ctx.next_functions[0][0]):
            ctx.layer._pending.add(Gradient.from_backward(ctx.selection, rows))
            ctx.layer._new_sentinel()
        return torch.zeros_like(ctx.layer._anchor), None, None, None


def _accumulates(leaf: Any) -> bool:
    """Return whether the running pass is a `backward`.

    An `autograd.grad` must not store any gradient.
    """
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError:  # torch raises this for a leaf whose gradient autograd.grad will return.
        return False


class AnchoredModule(torch.nn.Module):
    """An `AnchoredModule` has an anchor parameter and pending gradients.

    Its state dict omits the anchor.
    """

    def __init__(self, table: str, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._anchor = torch.nn.Parameter(torch.empty(0, device=device, dtype=dtype))
        self._pending = Pending(table)

    @property
    def _is_training_table(self) -> bool:
        return bool(self._anchor.requires_grad and torch.is_grad_enabled())

    def _attach(self, selection: RowSelection, rows: torch.Tensor) -> torch.Tensor:
        """Return `rows`, connected to autograd so that their gradient is stored for the table."""
        if not self._is_training_table:
            return rows
        return _TableGradient.apply(self._anchor, self, selection, [rows])

    def _new_sentinel(self) -> _GradSentinel:
        sentinel: _GradSentinel = torch.zeros_like(self._anchor).as_subclass(_GradSentinel)
        sentinel.pending = self._pending
        self._anchor.grad = sentinel
        return sentinel

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        # This override detects `model.zero_grad()`, which must discard the table's gradients too.
        # The user's dense optimizer and a hand-written step also clear the anchor's grad, but they
        # may run before the tables' step and must not discard anything. Only `model.zero_grad()`
        # clears the grad during a walk over the modules and without using its values.
        sentinel = self._new_sentinel() if self._pending.gradients else None
        yield from super().named_modules(*args, **kwargs)
        if sentinel is None or sentinel.used:
            return
        if sentinel.zeroed or self._anchor.grad is None:
            self._pending.discard()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        del destination[prefix + "_anchor"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state | {prefix + "_anchor": self._anchor}, prefix, *args)
