"""What handlers do around each request that the engine does not run by itself."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import grpc

from hotrows_server._grpc.drain import Drain
from hotrows_server._metrics import Metrics


@contextlib.contextmanager
def timed(op: str, drain: Drain, metrics: Metrics) -> Iterator[None]:
    began = time.perf_counter()
    try:
        with drain:
            yield
    except (asyncio.CancelledError, grpc.aio.InternalError):  # The caller has gone.
        metrics.count_cancelled()
        raise
    finally:
        metrics.observe[op](time.perf_counter() - began)
