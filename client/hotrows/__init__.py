"""The hotrows SDK: embedding tables on a GPU, read and trained over gRPC."""

from hotrows import aio
from hotrows._blocking import Client, Draft, Model, Table, connect
from hotrows._errors import (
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
from hotrows._model import ModelInfo, RunResult
from hotrows._ops import Delete, Lookup, Pool, Put, Stack, Update
from hotrows._optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from hotrows._results import ReadResult, Release, TableInfo
from hotrows._search import SearchResult
from hotrows._settings import Normal, Uniform, Zeros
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
