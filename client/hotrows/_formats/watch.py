"""Notices a file that changes while it is being loaded."""

import os
import stat

from hotrows._errors import InvalidRequest
from hotrows._formats.refusals import refusal, refusing


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Watch:
    """The files of a source, as they were before anything was read from them."""

    def __init__(self) -> None:
        self.stamps: dict[str, tuple[int, ...]] = {}

    def add(self, path: str, *, may_be_empty: bool = False) -> None:
        with refusing(path):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait for ever.
                raise InvalidRequest("it is not a regular file; save what it gives to one first")
            if not status.st_size and not may_be_empty:
                raise InvalidRequest("it is empty")
        self.stamps[path] = _stamp(status)

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if not os.path.exists(path) or _stamp(os.stat(path)) != stamp:
                raise refusal(path, "it changed while it was being loaded; load it again")
