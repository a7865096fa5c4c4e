"""This module has the layers' base class, and `fetch`, which batches their reads."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, ParamSpec

import numpy as np
import torch

from hotrows import InvalidRequest, ReadResult, Table
from hotrows._common import scalars
from hotrows._common.formatting import brief
from hotrows.torch._anchor import AnchoredModule
from hotrows.torch._clients import check_handle, client_of
from hotrows.torch._gradients import RowSelection

_P = ParamSpec("_P")


class PlannedRead(NamedTuple):
    """A `PlannedRead` holds a layer's selection, and a function that builds the output."""

    selection: RowSelection
    finish: Callable[[ReadResult], torch.Tensor]


def tensor_of(array: Any) -> torch.Tensor:
    """Return a tensor that shares the memory of a NumPy or CuPy array."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def takes_table(init: Callable[_P, None]) -> Callable[_P, None]:
    """Make a constructor check its table argument first.

    A caller who passes torch's (num_embeddings, embedding_dim) then gets a helpful error instead of
    a TypeError.
    """

    @functools.wraps(init)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        check_handle(args[1] if args[1:] else kwargs.get("table", kwargs.get("num_embeddings")))
        init(*args, **kwargs)

    return checked


class TableLayer(AnchoredModule):
    """A `TableLayer` is a module that reads one table.

    It is the base class of `Embedding` and `EmbeddingBag`.
    """

    def __init__(
        self,
        table: Table,
        padding_idx: int | str | None,
        max_norm: float | None,
        scale_grad_by_freq: bool,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        if max_norm is not None:
            raise InvalidRequest(
                "max_norm rewrites the rows that it reads, and a hotrows read changes nothing; "
                "normalise the layer's output instead"
            )
        if scale_grad_by_freq:
            raise InvalidRequest(
                "scale_grad_by_freq is not supported, as with torch's own sparse gradients"
            )
        super().__init__(table.name, device, dtype)
        info = table.info()
        self.table = table
        self.embedding_dim = info.dim
        self.num_embeddings: int | None = info.num_rows
        self._strings = info.key_type == "string"
        self.padding_idx = None if padding_idx is None else self._padding_key(padding_idx)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error, because pretrained rows must be put in a table instead."""
        raise InvalidRequest(
            "a layer takes a table, not a weight; fill one with "
            "table.put(torch.arange(len(weight)), weight)"
        )

    def _padding_key(self, given: int | str) -> int | str:
        if self._strings:
            if not isinstance(given, str):
                raise InvalidRequest(
                    f"the keys of table {self.table.name!r} are strings, so padding_idx must be "
                    f"one too, not {brief(given)}"
                )
            return given
        if (rows := self.num_embeddings) is not None:
            return scalars.integer("padding_idx", given, -rows, rows - 1) % rows
        # In a keyed table, a negative index is an ordinary key. Tensors hold keys as signed
        # integers.
        key = scalars.integer("padding_idx", given, -(2**63), 2**64 - 1)
        return key - 2**64 * (key >= 2**63)

    def _plan_read(self, input: Any) -> PlannedRead:
        raise NotImplementedError

    def _has_builtin_forward(self) -> bool:
        """Return whether `forward` is not overridden, so that `_plan_read` can replace a call."""
        builtin: Any = next(kind for kind in type(self).__mro__ if "_plan_read" in vars(kind))
        forward = getattr(self.forward, "__func__", None)
        return forward is builtin.forward and type(self).__call__ is builtin.__call__

    def _device_for(self, ids: Any) -> torch.device:
        own = self._anchor.device
        return ids.device if own.type == "cpu" and isinstance(ids, torch.Tensor) else own

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters:
            raise AttributeError(
                "a hotrows layer has no weight: read and set rows through layer.table, and freeze "
                "them with layer.requires_grad_(False)"
            )
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # This is only a warning, because an error would also stop strict=False from loading the
        # rest.
        if (key := prefix + "weight") in state and not hasattr(self, "weight"):
            warnings.warn(
                f"{key!r} is not loaded, as that layer's rows are in table {self.table.name!r}; "
                f"take it out with weight = state_dict.pop({key!r}), and load it with "
                "table.put(torch.arange(len(weight)), weight)",
                stacklevel=1,
            )
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx!r}"
        return f"{self.table.name!r}, dim={self.embedding_dim}{padding}"


def fetch(calls: Iterable[tuple[Any, ...]]) -> list[torch.Tensor]:
    """Return the output of each `(layer, *arguments)`, read in one round trip and at one version.

        user, history = fetch([(self.users, user_ids), (self.items, item_ids, offsets)])

    The layers' forward hooks do not run, and a layer that overrides `forward` is rejected.
    """
    outputs: list[torch.Tensor] = _fetch(calls)
    return outputs


@torch.compiler.disable
def _fetch(calls: Iterable[tuple[Any, ...]]) -> Any:
    listed = list(calls)
    for call in listed:
        has_arguments = isinstance(call, tuple | list) and len(call) > 1
        if not has_arguments or not isinstance(call[0], TableLayer):
            raise InvalidRequest(
                "fetch takes a list of tuples, each a hotrows layer and then its arguments, "
                f"not {brief(call)}"
            )
        if not call[0]._has_builtin_forward():
            raise InvalidRequest(
                f"fetch would skip the forward that this {type(call[0]).__name__} overrides; call "
                "the layer itself, or fetch from a plain layer and do the rest to its output"
            )
    return read(listed)


@torch.compiler.disable
def read(calls: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    """Return the outputs of several `(layer, *arguments)` calls, read in one request."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise InvalidRequest(
            "a traced or exported graph cannot read a table; take the dense part of the model alone"
        )
    if not calls:
        return []
    planned: list[PlannedRead] = []
    for layer, *arguments in calls:
        try:
            planned.append(layer._plan_read(*arguments))
        except InvalidRequest as error:
            raise error._with(table=layer.table.name, op=len(planned)) from None
    client = client_of([call[0].table for call in calls], "fetch from each in turn")
    results = client.read([each.selection.op() for each in planned])
    return [each.finish(result) for each, result in zip(planned, results, strict=True)]
