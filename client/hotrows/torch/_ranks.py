"""This module combines the gradients of all ranks of a process group into one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hotrows import Error, InvalidRequest
from hotrows._common.results import Version
from hotrows.torch._gradients import Gradient


class Step(NamedTuple):
    """A `Step` holds the gradients and the learning rates for one optimizer step."""

    gradients: list[Gradient]
    lrs: dict[str, float]  # There is an entry for every table, even one without gradients.


def group_of(model: torch.nn.Module, given: Any) -> Any:
    """Return the process group that steps together, or None if this process steps alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = given
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            if module._join_config.enable:
                raise InvalidRequest(
                    "hotrows.torch.Optimizer cannot run under DDP's join(), as every rank must "
                    "call step(); give the ranks equal numbers of batches, empty ones if need be"
                )
            group = module.process_group if group is None else group
            break
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        raise InvalidRequest(f"rank {dist.get_rank()} is not a member of process_group")
    return group if dist.get_world_size(group) > 1 else None


def _picklable(error: Exception) -> Error:
    """Return an error that can always be pickled, and that names the rank it came from."""
    if isinstance(error, Error):
        return type(error)(f"on rank {dist.get_rank()}: {error}")
    return Error(f"on rank {dist.get_rank()}: {type(error).__name__}: {error}")


def _combined(shares: list[Any]) -> Step:
    for share in shares:
        if isinstance(share, Error):
            raise share
    for rank, share in enumerate(shares):
        if share.lrs != shares[0].lrs:
            raise InvalidRequest(
                "the ranks take one step, so they need the same tables and learning rates, but "
                f"the group's rank 0 has {shares[0].lrs} and its rank {rank} has {share.lrs}"
            )
    return Step([gradient for share in shares for gradient in share.gradients], shares[0].lrs)


def step_together(
    group: Any, prepare: Callable[[], Step], write: Callable[[Step], Version]
) -> Version:
    """Have the first rank write the average of all ranks' gradients, and return its version.

    Whatever fails, every rank makes the same two collective calls and then raises the same error.
    The gather delays the write until all ranks have finished reading, and the broadcast makes all
    ranks wait for the write.
    """
    ranks, first = dist.get_world_size(group), dist.get_global_rank(group, 0)
    share: Step | Error
    try:
        step = prepare()
        share = Step([gradient.share(ranks) for gradient in step.gradients], step.lrs)
    except Exception as error:
        share = _picklable(error)
    shares: list[Any] | None = [None] * ranks if dist.get_rank() == first else None
    dist.gather_object(share, shares, dst=first, group=group)

    outcome: list[Version | Error] = [0]
    if shares is not None:
        try:
            outcome[0] = write(_combined(shares))
        except Exception as error:
            outcome[0] = error if isinstance(error, Error) else _picklable(error)
    dist.broadcast_object_list(outcome, src=first, group=group)
    if isinstance(outcome[0], Error):
        raise outcome[0]
    return outcome[0]
