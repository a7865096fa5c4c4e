"""This module creates files and directories that only their owner can use."""

import contextlib
import os
from pathlib import Path

FILE_MODE, DIRECTORY_MODE = 0o600, 0o700


def set_mode(target: int | str | Path, mode: int, *, dir_fd: int | None = None) -> None:
    # Some file systems have no modes, and an existing file may belong to another user.
    with contextlib.suppress(OSError):
        os.chmod(target, mode, dir_fd=dir_fd)


def open_private(path: str | Path, flags: int, *, dir_fd: int | None = None) -> int:
    """Open a file as `os.open` does, and create it for its owner alone, whatever the umask.

    This also serves as the `opener` of the built-in `open`.
    """
    fd = os.open(path, flags, FILE_MODE, dir_fd=dir_fd)
    if flags & os.O_CREAT:
        set_mode(fd, FILE_MODE)  # The umask may have removed some of the owner's permissions.
    return fd


def make_private_directory(path: Path) -> None:
    """Create a directory that only its owner can use, whatever the umask."""
    path.mkdir(DIRECTORY_MODE, exist_ok=True)
    set_mode(path, DIRECTORY_MODE)
