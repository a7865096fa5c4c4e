"""This module defines the optimizers that can train a table.

An update changes only the rows that it names. Once per step, `weight_decay` times each such row is
added to the row's summed gradient.
"""

from dataclasses import KW_ONLY, dataclass

from hotrows._common.scalars import CheckedFields


@dataclass(frozen=True)
class SGD(CheckedFields):
    """`SGD` is plain gradient descent, which keeps no state."""

    lr: float = 0.01
    _: KW_ONLY
    weight_decay: float = 0.0


@dataclass(frozen=True)
class _Accumulating(CheckedFields):
    """This base class has the settings that `Adagrad` and `RowwiseAdagrad` share."""

    lr: float = 0.01
    _: KW_ONLY
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class Adagrad(_Accumulating):
    """`Adagrad` matches `torch.optim.Adagrad` on sparse gradients.

    It keeps one float32 per value.
    """


@dataclass(frozen=True)
class RowwiseAdagrad(_Accumulating):
    """`RowwiseAdagrad` is Adagrad on the mean of each row's squared gradients, as in FBGEMM.

    It keeps one float32 per row.
    """


@dataclass(frozen=True)
class Adam(CheckedFields):
    """`Adam` matches `torch.optim.SparseAdam`, with one step count per table.

    It keeps two float32s per value.
    """

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam
