"""This module detects whether a GradScaler is in use, by searching the heap for one.

There is no more direct way. A scaler does not mark the gradients that it scales, and may never be
passed a hotrows object. Autograd has also freed the scale by the time that a gradient reaches a
layer.
"""

import gc
import sys
import weakref
from typing import Any

import torch

NO_SCALING = (
    "hotrows tables cannot be trained while a GradScaler is in use: it cannot unscale their "
    "gradients, or skip their step when one overflows; delete the scaler, even one for another "
    "model, call zero_grad(), and use autocast with bfloat16, which needs none"
)


def _with_subclasses(kind: type[Any]) -> list[type[Any]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))]


class _ScalerFinder:
    """A `_ScalerFinder` repeats the slow heap search only when there may be a new scaler."""

    def __init__(self) -> None:
        self._known: list[weakref.ref[Any]] = []
        self._other_references: int | None = None

    def scalers(self) -> list[Any]:
        kinds = _with_subclasses(torch.amp.GradScaler)
        # Every instance holds a reference to its class, so a new one shows in the count.
        references = sum(map(sys.getrefcount, kinds))
        found = [scaler for known in self._known if (scaler := known()) is not None]
        if references - len(found) != self._other_references:
            found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
            self._known = [weakref.ref(scaler) for scaler in found]
            self._other_references = references - len(found)
        return found


_finder = _ScalerFinder()


def _any_has_scaled() -> bool:
    # A scaler creates `_scale` only if it is enabled, and only when it first scales a loss.
    return any(getattr(scaler, "_scale", None) is not None for scaler in _finder.scalers())


def scaler_in_use() -> bool:
    if not _any_has_scaled():
        return False
    gc.collect()  # A deleted scaler may survive in a reference cycle, such as a traceback's.
    return _any_has_scaled()
