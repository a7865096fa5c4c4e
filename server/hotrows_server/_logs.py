"""This module configures the server's log messages, which go to standard error."""

import contextlib
import datetime
import enum
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator

import hotrows

_log = logging.getLogger("hotrows")


class LogFormat(enum.StrEnum):
    """A `LogFormat` is a value of the --log-format option."""

    PLAIN = "plain"
    JSON = "json"


class _Json(logging.Formatter):
    """A `_Json` formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    _log.error("a thread failed", exc_info=failure.exc_value)


@contextlib.contextmanager
def logging_as(form: LogFormat) -> Iterator[None]:
    """Configure logging. With JSON, an error that ends the server is logged as JSON too."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(plain if form is LogFormat.PLAIN else _Json())
    logging.basicConfig(handlers=[handler])
    _log.setLevel(logging.INFO)
    # gRPC's core writes its own lines without using `logging`, even one for each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR" if form is LogFormat.PLAIN else "NONE")
    if form is LogFormat.PLAIN:
        yield
        return
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_failure
    try:
        yield
    except Exception as error:
        _log.critical("%s", error, exc_info=not isinstance(error, hotrows.Error))
        sys.exit(1)
