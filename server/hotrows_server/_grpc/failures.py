"""This module turns exceptions into the errors that clients receive, and logs and counts them."""

import logging
import time
from typing import Any, NoReturn

import grpc

from hotrows import Error, StorageError
from hotrows._wire.error_codec import error_to_proto
from hotrows._wire.protocol import ERROR_FIELDS_TRAILER, ERROR_TRAILER
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._metrics import RequestCounters
from hotrows_server._service.unexpected import as_error

_log = logging.getLogger("hotrows")

# Messages are truncated to fit gRPC's limit on metadata. Over that limit, the caller would get
# RESOURCE_EXHAUSTED instead of the real status.
_MAX_MESSAGE_CHARS = 1000
_LOG_EVERY = 10.0  # Errors that come in floods are logged once in this many seconds.


async def end_call(context: Any, error: Error) -> NoReturn:
    """End a call with an error's status, and with its name and its fields in trailers."""
    fields = error_to_proto(error)
    fields.ClearField("message")  # The status already carries the message.
    trailers = (ERROR_TRAILER, fields.name), (ERROR_FIELDS_TRAILER, fields.SerializeToString())
    await context.abort(grpc.StatusCode[error._status], str(error)[:_MAX_MESSAGE_CHARS], trailers)
    raise AssertionError("abort raises")


def silence_disconnect_errors() -> None:
    """Hide the traceback that gRPC logs if a caller gives up just as its status is sent.

    gRPC sends most statuses after the handler has returned, so the exception cannot be caught.
    """

    def should_log(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))

    # The logger is named after the module that defines the exception.
    logging.getLogger(grpc.aio.InternalError.__module__).addFilter(should_log)


class ErrorReporter:
    """An `ErrorReporter` turns a request's exception into the error to send, and counts it."""

    def __init__(self, counters: RequestCounters) -> None:
        self._counters = counters
        self._denials, self._denial_logged_at = 0, -_LOG_EVERY
        self._storage_logged_at = -_LOG_EVERY

    def log_denial(self, peer: str, denial: Error, count: int = 1) -> None:
        self._denials += count
        if (now := time.monotonic()) - self._denial_logged_at >= _LOG_EVERY:
            _log.warning("denied %s: %s (%d denied so far)", peer, denial._problem, self._denials)
            self._denial_logged_at = now

    def log_storage_error(self, error: Error) -> None:
        if (now := time.monotonic()) - self._storage_logged_at >= _LOG_EVERY:
            _log.error("%s", error)
            self._storage_logged_at = now

    def record(self, raised: Exception) -> Error:
        error = as_error(raised)
        if isinstance(error, StorageError):
            self.log_storage_error(error)
        self._counters.count_error(error)
        return error

    def to_proto(self, raised: Exception) -> pb.Error:
        error = self.record(raised)
        message = error_to_proto(error)
        message.code = grpc.StatusCode[error._status].value[0]
        return message

    def reply(self, raised: Exception, request_id: int) -> bytes:
        """Return the StreamReply that fails one request."""
        return pb.StreamReply(id=request_id, error=self.to_proto(raised)).SerializeToString()
