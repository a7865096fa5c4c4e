"""This package is the SDK of hotrows, which serves and trains embedding tables on a GPU."""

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
from hotrows._common.ops import Delete, Lookup, Pool, Put, Stack, Update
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
