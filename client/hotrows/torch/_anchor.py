"""Ties rows that live elsewhere into autograd and into `nn.Module`.

torch freezes, moves, casts and clears a model by way of its parameters. So a layer has one, its
anchor, which holds no numbers, and the table's gradients wait beside it for the next step.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from hotrows.torch._gradients import Gradient, Selection
from hotrows.torch._pending import Pending

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_RESCALE = frozenset(
    {"mul_", "div_", "clamp_", "clip_", "_foreach_mul_", "_foreach_div_", "_foreach_clamp_min_"}
)
# All that zero_grad does to a gradient. Anything else is a use of its values.
_CLEARING = frozenset({"__get__", "detach_", "requires_grad_", "zero_"})


class _Witness(torch.Tensor):
    """An anchor's `grad`. What is done to it was meant for the table's gradients."""

    pending: Pending
    zeroed = used = False

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # So that `grad.data.div_(2)` is seen too.
            return args[0]
        name = getattr(func, "__name__", "")
        for position, given in enumerate((*args, *(kwargs or {}).values())):
            for each in given if isinstance(given, list | tuple) else [given]:
                if isinstance(each, cls):
                    each.used |= name not in _CLEARING
                    if position == 0:
                        each.notice(name)
        with torch._C.DisableTorchFunctionSubclass():
            if name == "linalg_vector_norm" and args:  # torch has no max norm of no numbers.
                return args[0].new_zeros(())
            return func(*args, **(kwargs or {}))

    def notice(self, name: str) -> None:
        if name == "zero_":
            self.zeroed = True
        elif name == _UNSCALE:  # By a scaler that gc.freeze() may have hidden from the search.
            self.pending.scaled = bool(self.pending.gradients)
        elif name in _RESCALE:
            warnings.warn(
                "clipping or rescaling the gradients of model.parameters() leaves those of hotrows "
                "tables as they are; if that is intended, pass only the other parameters",
                stacklevel=1,
            )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, layer: "Anchored", of: Selection, rows: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.layer, ctx.of = layer, of
        # Out of a list, since an input that is returned becomes a view that refuses in-place ops.
        return rows.pop()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if _accumulates(ctx.next_functions[0][0]):
            ctx.layer._pending.add(Gradient.taken(ctx.of, rows))
            ctx.layer._watch()
        return torch.zeros_like(ctx.layer._anchor), None, None, None


def _accumulates(leaf: Any) -> bool:
    """Whether this pass is a `backward`, and not an `autograd.grad`, which must leave no trace."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError:  # How torch answers for a leaf whose gradient autograd.grad will return.
        return False


class Anchored(torch.nn.Module):
    def __init__(self, table: str, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._anchor = torch.nn.Parameter(torch.empty(0, device=device, dtype=dtype))
        self._pending = Pending(table)

    @property
    def _learns(self) -> bool:
        return bool(self._anchor.requires_grad and torch.is_grad_enabled())

    def _tie(self, of: Selection, rows: torch.Tensor) -> torch.Tensor:
        """Return `rows`, whose gradient will go to the table."""
        return _Tie.apply(self._anchor, self, of, [rows]) if self._learns else rows

    def _watch(self) -> _Witness:
        witness: _Witness = torch.zeros_like(self._anchor).as_subclass(_Witness)
        witness.pending = self._pending
        self._anchor.grad = witness
        return witness

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        # Three things clear an anchor's grad. A model's zero_grad means the tables too. The user's
        # optimizer and a hand-written step do not, and may run before the tables' step. Only the
        # first does it in the middle of a walk over the modules, and without using the gradient.
        witness = self._watch() if self._pending.gradients else None
        yield from super().named_modules(*args, **kwargs)
        if witness is None or witness.used:
            return
        if witness.zeroed or self._anchor.grad is None:
            self._pending.discard()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        del destination[prefix + "_anchor"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state | {prefix + "_anchor": self._anchor}, prefix, *args)
