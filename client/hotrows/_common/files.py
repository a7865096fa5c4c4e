"""This module has helpers for file paths, for syncing folders and for reporting file errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def to_path(value: Any) -> str:
    try:
        path = os.path.expanduser(os.fsdecode(value))
        if not path or b"\0" in os.fsencode(path):
            raise ValueError
    except (TypeError, ValueError):
        raise InvalidRequest(f"{brief(value)} is not a path") from None
    return path


def extension(path: str) -> tuple[str, bool]:
    """Return a path's extension in lower case, and whether ".gz" follows it."""
    lower = path.lower()
    return os.path.splitext(lower.removesuffix(".gz"))[1], lower.endswith(".gz")


def sync_folder(folder: str | os.PathLike[str]) -> None:
    """Flush a folder's entries to disk, so that new and renamed files survive a power failure."""
    if os.name != "posix":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_error(name: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{name}: {cause}", source=name)


@contextmanager
def reporting_file_errors(name: str) -> Iterator[None]:
    """Report an OSError or InvalidRequest as an InvalidRequest that starts with the file's name."""
    try:
        yield
    except InvalidRequest as error:
        folder = name.rstrip(os.sep) + os.sep
        if error.source is not None and (error.source == name or error.source.startswith(folder)):
            raise
        raise error._with(f"{name}: {error._problem}", source=name) from None
    except OSError as error:
        what = error.filename if error.filename not in (None, name) else "it"
        raise file_error(name, f"cannot read {what}: {error.strerror or error}") from None
