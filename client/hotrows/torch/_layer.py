"""What both layers share, and the read that serves any number of them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from hotrows import InvalidRequest, ReadResult, Table, _scalars
from hotrows._errors import brief
from hotrows.torch._anchor import Anchored
from hotrows.torch._clients import check_handle, client_of
from hotrows.torch._gradients import Selection


class Call(NamedTuple):
    """What a layer must read, and how that becomes its output."""

    selection: Selection
    finish: Callable[[ReadResult], torch.Tensor]


def tensor_of(array: Any) -> torch.Tensor:
    """Share the memory of a NumPy or CuPy array."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


class Layer(Anchored):
    def __init__(
        self,
        table: Table,
        padding_idx: int | str | None,
        max_norm: float | None,
        scale_grad_by_freq: bool,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        check_handle(table)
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

    def _padding_key(self, given: int | str) -> int | str:
        if self._strings:
            if not isinstance(given, str):
                raise InvalidRequest(
                    f"the keys of table {self.table.name!r} are strings, so padding_idx must be "
                    f"one too, not {brief(given)}"
                )
            return given
        if (rows := self.num_embeddings) is not None:
            return _scalars.integer("padding_idx", given, -rows, rows - 1) % rows
        # A keyed table has no end to count from. Tensors hold its keys as signed integers.
        key = _scalars.integer("padding_idx", given, -(2**63), 2**64 - 1)
        return key - 2**64 * (key >= 2**63)

    def _call(self, input: Any) -> Call:
        raise NotImplementedError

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

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx!r}"
        return f"{self.table.name!r}, dim={self.embedding_dim}{padding}"


def fetch(calls: Iterable[tuple[Any, ...]]) -> list[torch.Tensor]:
    """Return what each `(layer, *arguments)` would, in one round trip and at one version.

        user, history = fetch([(self.users, user_ids), (self.items, item_ids, offsets)])

    The layers' forward hooks do not run.
    """
    outputs: list[torch.Tensor] = _fetch(calls)
    return outputs


@torch.compiler.disable
def _fetch(calls: Iterable[tuple[Any, ...]]) -> list[torch.Tensor]:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise InvalidRequest(
            "a traced or exported graph cannot read a table; take the dense part of the model alone"
        )
    tables, planned = [], []
    for call in calls:
        if not (isinstance(call, tuple | list) and len(call) > 1 and isinstance(call[0], Layer)):
            raise InvalidRequest(
                "fetch takes a list of tuples, each a hotrows layer and then its arguments, "
                f"not {brief(call)}"
            )
        tables.append(call[0].table)
        planned.append(call[0]._call(*call[1:]))
    if not planned:
        return []
    client = client_of(tables, "fetch from each in turn")
    results = client.read([each.selection.op() for each in planned])
    return [each.finish(result) for each, result in zip(planned, results, strict=True)]
