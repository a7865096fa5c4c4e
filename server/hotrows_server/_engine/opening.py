"""This module opens the native engine on the requested device."""

import logging
import re

from hotrows import InvalidRequest, Unavailable
from hotrows._common.formatting import brief
from hotrows_server._native import Engine

MAX_MESSAGE_MIB = 256
MAX_QUEUE = 1024
WRITE_ID_SECONDS = 86_400.0

_log = logging.getLogger("hotrows")


def open_engine(
    device: str,
    max_message_mib: int = MAX_MESSAGE_MIB,
    max_queue: int = MAX_QUEUE,
    write_id_seconds: float = WRITE_ID_SECONDS,
) -> Engine:
    match = isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", device)
    if not match:
        raise InvalidRequest(f"device must be auto, cpu, cuda or cuda:N, not {brief(device)}")
    limits = max_message_mib << 20, max_queue, write_id_seconds
    why = "as asked"
    try:
        engine = Engine(None if device == "cpu" else int(match[1] or 0), *limits)
        if device == "auto":
            why = "the first GPU"
    except Unavailable as error:
        if device != "auto":
            raise Unavailable(f"cannot use {device}: {error}") from None
        engine, why = Engine(None, *limits), f"because {error}"
    _log.info("using %s (%s), %s", engine.device, engine.device_name, why)
    return engine
