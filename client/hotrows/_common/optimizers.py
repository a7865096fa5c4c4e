"""The optimizers that a table can be trained by.

Only the rows that an update names move. `weight_decay` adds that multiple of such a row to its
summed gradient, once a step.
"""

from dataclasses import KW_ONLY, dataclass

from hotrows._common.scalars import CheckedFields


@dataclass(frozen=True)
class SGD(CheckedFields):
    """Plain gradient descent, which keeps no state."""

    lr: float = 0.01
    _: KW_ONLY
    weight_decay: float = 0.0


@dataclass(frozen=True)
class _Accumulating(CheckedFields):
    lr: float = 0.01
    _: KW_ONLY
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass(frozen=True)
class Adagrad(_Accumulating):
    """As `torch.optim.Adagrad` on sparse gradients. Keeps a float32 for each value."""


@dataclass(frozen=True)
class RowwiseAdagrad(_Accumulating):
    """Adagrad on the mean of a row's squared gradients, as FBGEMM's. Keeps a float32 a row."""


@dataclass(frozen=True)
class Adam(CheckedFields):
    """As `torch.optim.SparseAdam`, with one step count a table. Keeps two float32s a value."""

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam
