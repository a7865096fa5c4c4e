"""A table's settings, as the engine takes them."""

import dataclasses
import hashlib

from hotrows import SGD, Normal, Uniform, Zeros
from hotrows._settings import Init, Optimizer, Settings
from hotrows_server import _native


def _seed(init: Normal | Uniform, name: str) -> int:
    if init.seed is not None:
        return init.seed
    # Part of the format, as initial rows are.
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def native_init(init: Init, name: str) -> _native.Init:
    if isinstance(init, Zeros):
        return _native.Init.zeros()
    if isinstance(init, Normal):
        return _native.Init.normal(init.std, _seed(init, name))
    return _native.Init.uniform(init.low, init.high, _seed(init, name))


def native_optimizer(optimizer: Optimizer) -> _native.Optimizer:
    if isinstance(optimizer, SGD):
        return _native.Optimizer.sgd(optimizer.lr)
    return _native.Optimizer.adagrad(
        optimizer.lr, optimizer.lr_decay, optimizer.initial_accumulator_value, optimizer.eps
    )


def differences(existing: Settings, wanted: Settings) -> list[str]:
    return [
        f"its {field.name} is {have}, not {want}"
        for field in dataclasses.fields(Settings)
        if (have := getattr(existing, field.name)) != (want := getattr(wanted, field.name))
    ]
