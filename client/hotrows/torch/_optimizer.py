"""This module defines the torch optimizer that applies gradients to a model's hotrows tables."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hotrows import Error, InvalidRequest, OutcomeUnknown, Table, TableInfo, Zeros
from hotrows._common import scalars
from hotrows._common.results import Version
from hotrows.torch._clients import client_of, is_remote
from hotrows.torch._gradients import write_ops
from hotrows.torch._layer import TableLayer
from hotrows.torch._ranks import Step, group_of, step_together
from hotrows.torch._scalers import NO_SCALING
from hotrows.torch._writer import Writer

# torch's optimizers read these settings from a parameter group, but a table fixes them when it is
# created.
_FIXED_SETTINGS = ("betas", "eps", "lr_decay", "maximize", "momentum", "weight_decay")
_PICKLED_ATTRIBUTES = (
    "_writer",
    "_model",
    "_layers",
    "_pending",
    "_tables",
    "_process_group",
    "_unseen_version",
)
_SAMPLED_VALUES = 2**18


def _learning_rate(lr: object) -> float:
    return scalars.number("lr", lr.item() if isinstance(lr, torch.Tensor) else lr)


def _is_all_zeros(table: Table, info: TableInfo) -> bool:
    """Return whether a table's rows all seem to be zeros, with zeros as their initial value too."""
    if not isinstance(info.init, Zeros):
        return False
    if info.num_rows is None:
        return info.size == 0
    # A dense table does not record whether its rows were ever set, so sample some of them.
    count = min(info.num_rows, _SAMPLED_VALUES // info.dim)
    return info.steps == 0 and not table[np.arange(count) * info.num_rows // count].any()


def _check_trainable(table: Table, info: TableInfo) -> None:
    if info.dtype == "int8":
        raise InvalidRequest(
            f"table {table.name!r} is int8, which cannot be trained; freeze its layers with "
            "requires_grad_(False), or train a float table"
        )
    if _is_all_zeros(table, info):
        warnings.warn(
            f"table {table.name!r} is empty and its rows start as all zeros, so it may never "
            "learn: rows that are multiplied together get no gradient; create it with "
            "init=hotrows.Normal(std=...), or put rows in it first",
            stacklevel=3,
        )


def _has_reached(version: Version, other: Version) -> bool:
    now, then = ((each,) if isinstance(each, int) else each for each in (version, other))
    return len(now) == len(then) and all(a >= b for a, b in zip(now, then, strict=True))


class Optimizer(torch.optim.Optimizer):
    """This optimizer steps the tables of `model`'s hotrows layers, each by its table's optimizer.

    The model's own parameters are left to another optimizer. There is one parameter group for each
    table. Its "lr" starts as `lr`, or as the table's own learning rate if `lr` is None.

    Under `torch.distributed`, every rank of `process_group` must call `step`, and the tables take
    one step on the average of the ranks' gradients. If `process_group` is None, the group of
    `model`'s DDP wrapper is used, or else the default group.
    """

    # This flag makes a GradScaler call `step`, which can then explain why scaling is not supported.
    _step_supports_amp_scaling = True

    def __init__(
        self, model: torch.nn.Module, lr: float | None = None, process_group: Any = None
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidRequest(
                f"hotrows.torch.Optimizer takes the model itself, not a {type(model).__name__}"
            )
        lr = None if lr is None else _learning_rate(lr)
        layers = [module for module in model.modules() if isinstance(module, TableLayer)]
        if not layers:
            raise InvalidRequest("the model has no hotrows.torch.Embedding or EmbeddingBag")
        client = client_of(
            [layer.table for layer in layers],
            "a step is one write, so make an Optimizer for the layers of each",
        )
        by_table: dict[str, list[TableLayer]] = {}
        for layer in layers:
            by_table.setdefault(layer.table.name, []).append(layer)
        groups = []
        for name, sharing in by_table.items():
            info = sharing[0].table.info()
            anchors = [layer._anchor for layer in sharing]
            if any(anchor.requires_grad for anchor in anchors):
                _check_trainable(sharing[0].table, info)
            table_lr = info.optimizer.lr if lr is None else lr
            groups.append({"params": anchors, "table": name, "lr": table_lr})
        super().__init__(groups, {} if lr is None else {"lr": lr})
        self._model, self._layers, self._tables = model, layers, list(by_table)
        self._writer, self._process_group = Writer(client), process_group
        # This is 0 until the ranks first write, then the version of that write, and None once this
        # rank has confirmed that its server has reached that version.
        self._unseen_version: Version | None = 0
        self._pending = [layer._pending for layer in layers]
        self._register()

    def _register(self) -> None:
        for pending in self._pending:
            pending.has_optimizer = True

    def __getstate__(self) -> dict[str, Any]:
        # torch's implementation keeps only its own attributes.
        state: dict[str, Any] = super().__getstate__()
        return state | {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Copied layers count as having no optimizer, so register this copy with them.
        self._register()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_tables"):
            raise InvalidRequest(
                "hotrows.torch.Optimizer has one group for each table of its model, and takes no "
                "more; give other parameters to a torch optimizer"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups' settings, by position. The tables hold all other state."""
        super().load_state_dict(state_dict)
        for group, name in zip(self.param_groups, self._tables, strict=True):
            group["table"] = name

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients that no step has applied."""
        super().zero_grad(set_to_none)
        for pending in self._pending:
            pending.discard()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply all gradients since the last step in one write, and return the closure's loss.

        If this raises anything but `OutcomeUnknown`, no table has changed and the gradients are
        kept. After `OutcomeUnknown`, the next step first retries this write, which is applied at
        most once.
        """
        if hasattr(self, "found_inf"):
            # A GradScaler sets these two attributes, and removes them only after a step that
            # returns.
            del self.found_inf, self.grad_scale
            for pending in self._pending:
                pending.scaled = bool(pending.gradients)
            raise InvalidRequest(NO_SCALING)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        group = group_of(self._model, self._process_group)
        try:
            if group is None:
                self._write(self._prepare())
            else:
                version = step_together(group, self._prepare_rank, self._write)
                if self._unseen_version == 0:
                    self._unseen_version = version
        except BaseException as error:
            if isinstance(error, OutcomeUnknown) or not isinstance(error, Error):
                self._consume_gradients()  # The write may have been applied already.
            raise
        arrived = any(pending.passes for pending in self._pending)
        applied = any(pending.gradients for pending in self._pending)
        self._consume_gradients()
        if arrived and not applied:
            warnings.warn(
                "all the tables' gradients were discarded before this step, so it applied none of "
                "them; call step() before you clear the model's gradients",
                stacklevel=4,
            )
        return loss

    def _consume_gradients(self) -> None:
        for pending in self._pending:
            pending.stepped()

    def _prepare(self) -> Step:
        if any(pending.scaled for pending in self._pending):
            raise InvalidRequest(NO_SCALING)
        lrs = {}
        for name, group in zip(self._tables, self.param_groups, strict=True):
            for setting in _FIXED_SETTINGS:
                if group.get(setting):
                    raise InvalidRequest(
                        f"the group of table {name!r} sets {setting!r}, but only 'lr' can change; "
                        "the rest is the optimizer that the table was created with"
                    )
            lrs[name] = _learning_rate(group["lr"])
        return Step([each for pending in self._pending for each in pending.gradients], lrs)

    def _prepare_rank(self) -> Step:
        """Prepare the step, but raise if this rank and the first rank use different servers."""
        table = self._layers[0].table
        if not is_remote(table):
            raise InvalidRequest(
                "ranks cannot share an engine inside one process; run `hotrows serve`, and use "
                "hotrows.connect on every rank"
            )
        # Compare versions and not addresses, because a server has many addresses and every machine
        # has a localhost.
        if self._unseen_version:
            if not _has_reached(table.lookup([]).version, self._unseen_version):
                raise InvalidRequest(
                    f"{table!r} has not seen the ranks' last step; connect them all to one server"
                )
            self._unseen_version = None
        return self._prepare()

    def _write(self, step: Step) -> Version:
        return self._writer.write(write_ops(step.gradients, step.lrs))
