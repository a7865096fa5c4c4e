"""This module converts the inputs of torch's embedding layers to flat ids and bag lengths."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotrows import InvalidRequest
from hotrows._common.arrays import as_bags, flatten, integers, to_host
from hotrows._common.missing_values import INTEGERS, KEYS, NUMBERS, complete

# Flat ids are an int64 tensor, or a list of str for a table with string keys.
Ids = Any
Lengths = NDArray[np.int64]


def flat_ids(input: Any, strings: bool) -> tuple[Ids, tuple[int, ...]]:
    """Return a flat copy of the ids, and their shape.

    Callers may refill their buffers before the step.
    """
    if strings:
        if isinstance(input, torch.Tensor):
            raise InvalidRequest("the table's keys are strings: give a list of str, not a tensor")
        keys = np.asarray(complete("ids", input, KEYS), dtype=object)
        return keys.ravel().tolist(), keys.shape
    if not isinstance(input, torch.Tensor):
        array = integers("ids", input, to_host)
        return torch.from_numpy(array.flatten().view(np.int64)), array.shape
    if input.is_nested:
        raise InvalidRequest("only an EmbeddingBag takes a nested tensor; pass its values()")
    input = complete("ids", input, INTEGERS)
    if input.is_floating_point() or input.is_complex():
        raise InvalidRequest(f"ids must be integers, not {input.dtype}")
    bits = input.view(torch.int64) if input.dtype == torch.uint64 else input
    ids = bits.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    return ids.view(-1), tuple(input.shape)


def is_key(ids: Ids, key: int | str) -> torch.Tensor:
    if isinstance(key, str):
        return torch.from_numpy(np.asarray(ids, dtype=object) == np.asarray(key, dtype=object))
    return ids == key


def select(ids: Ids, wanted: torch.Tensor) -> Ids:
    return list(compress(ids, wanted.tolist())) if isinstance(ids, list) else ids[wanted]


class Bags(NamedTuple):
    """A `Bags` holds flat ids, the length of each bag, and optional weights."""

    ids: Ids
    lengths: Lengths
    weights: torch.Tensor | None  # A float32 for each id.

    def without(self, key: int | str | None) -> "Bags":
        if key is None:
            return self
        wanted = ~is_key(self.ids, key)
        kept_before = np.concatenate([[0], wanted.cpu().numpy().cumsum()])
        return Bags(
            select(self.ids, wanted),
            np.diff(kept_before[self.lengths.cumsum()], prepend=0),
            None if self.weights is None else self.weights[wanted.to(self.weights.device)],
        )


def _lengths(offsets: Any, count: int, include_last_offset: bool) -> Lengths:
    bounds = integers("offsets", offsets, to_host).astype(np.int64)
    if bounds.ndim != 1:
        raise InvalidRequest(f"offsets must be 1-D, not of shape {bounds.shape}")
    if not include_last_offset:
        bounds = np.append(bounds, count)
    elif len(bounds) == 0 or bounds[-1] != count:
        raise InvalidRequest(
            f"with include_last_offset, offsets must end with {count}, the number of ids"
        )
    if bounds[0] != 0:
        raise InvalidRequest("offsets must start with 0")
    if (beyond := np.flatnonzero(bounds > count)).size:
        at = int(beyond[0])
        raise InvalidRequest(
            f"offset {bounds[at]} at position {at} is past the {count} ids", position=at
        )
    lengths: Lengths = np.diff(bounds)
    if (backwards := np.flatnonzero(lengths < 0)).size:
        at = int(backwards[0]) + 1
        raise InvalidRequest(f"offsets decrease at position {at}", position=at)
    return lengths


def _as_tensor(values: Any) -> torch.Tensor:
    if torch.is_tensor(values) or hasattr(values, "__cuda_array_interface__"):
        return torch.as_tensor(values)
    # The values are copied, since torch warns of sharing a read-only array. It also warns of a list
    # of arrays, which is what a column of lists has become.
    is_column = isinstance(values, list) and values and isinstance(values[0], np.ndarray)
    return torch.tensor(np.asarray(values) if is_column else values)


def _flat_weights(weights: Any, shape: tuple[int, ...]) -> torch.Tensor | None:
    if weights is None:
        return None
    weights = _as_tensor(weights)
    if weights.shape != shape:
        raise InvalidRequest(
            f"per_sample_weights have shape {tuple(weights.shape)}, but the ids have shape {shape}"
        )
    return weights.reshape(-1).to(torch.float32, copy=True)


def flat_bags(
    input: Any, offsets: Any, weights: Any, include_last_offset: bool, strings: bool
) -> Bags:
    if offsets is None and getattr(input, "is_nested", False):
        if input.layout != torch.jagged or input.dim() != 2 or not input.is_contiguous():
            raise InvalidRequest("a nested input must be 2-D, contiguous and of layout jagged")
        input, offsets, include_last_offset = input.values(), input.offsets(), True
        weights = weights.values() if getattr(weights, "is_nested", False) else weights
    if weights is not None:
        weights = complete("per_sample_weights", weights, NUMBERS)
    if offsets is None and (bags := as_bags("input", input, KEYS)) is not None:
        input, sizes = flatten(bags)
        offsets, include_last_offset = np.cumsum([0, *sizes]), True
        is_grid = getattr(weights, "ndim", 0) == 2
        bags = weights if is_grid else as_bags("per_sample_weights", weights, NUMBERS)
        if bags is not None:
            if [len(bag) for bag in bags] != sizes:
                raise InvalidRequest("per_sample_weights must have the same bags as the ids")
            # Joining the weights as tensors keeps their gradients.
            weights = torch.cat([_as_tensor(bag) for bag in bags]) if sizes else None

    ids, shape = flat_ids(input, strings)
    if len(shape) == 2 and offsets is None:
        lengths = np.full(shape[0], shape[1], np.int64)
    elif len(shape) == 1 and offsets is not None:
        lengths = _lengths(offsets, shape[0], include_last_offset)
    else:
        raise InvalidRequest(
            "give 1-D ids with offsets, or 2-D ids without; "
            f"these have shape {shape} and {'no ' if offsets is None else ''}offsets"
        )
    return Bags(ids, lengths, _flat_weights(weights, shape))
