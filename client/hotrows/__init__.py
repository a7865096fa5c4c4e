"""This package is the SDK of hotrows, which serves and trains embedding tables on a GPU."""

import sys as _sys

from hotrows import aio
from hotrows._blocking import Client, Draft, Model, Table, connect
from hotrows._common.errors import (
    Conflict,
    Denied,
    Error,
    InvalidRequest,
    KeyNotFound,
    NotFound,
    OutcomeUnknown,
    OutOfMemory,
    Overloaded,
    StorageError,
    Timeout,
    Unavailable,
)
from hotrows._common.ops import Delete, Features, Lookup, Pool, Put, Stack, Update
from hotrows._common.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from hotrows._common.planning.search import SearchResult
from hotrows._common.results import ModelInfo, ReadResult, Release, RunResult, TableInfo
from hotrows._common.settings import Normal, Uniform, Zeros
from hotrows._tls import TLS
from hotrows._version import __version__

__all__ = [
    "SGD",
    "TLS",
    "Adagrad",
    "Adam",
    "Client",
    "Conflict",
    "Delete",
    "Denied",
    "Draft",
    "Error",
    "Features",
    "InvalidRequest",
    "KeyNotFound",
    "Lookup",
    "Model",
    "ModelInfo",
    "Normal",
    "NotFound",
    "OutOfMemory",
    "OutcomeUnknown",
    "Overloaded",
    "Pool",
    "Put",
    "ReadResult",
    "Release",
    "RowwiseAdagrad",
    "RunResult",
    "SearchResult",
    "Stack",
    "StorageError",
    "Table",
    "TableInfo",
    "Timeout",
    "Unavailable",
    "Uniform",
    "Update",
    "Zeros",
    "__version__",
    "aio",
    "connect",
]

# Pickles and torch checkpoints that users have saved name their classes by these module paths.
for _saved, _current in {
    "_ops": "ops",
    "_optimizers": "optimizers",
    "_results": "results",
    "_search": "planning.search",
    "_settings": "settings",
}.items():
    _sys.modules[f"hotrows.{_saved}"] = _sys.modules[f"hotrows._common.{_current}"]
