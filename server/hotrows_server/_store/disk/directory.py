"""This module locks a data directory, commits its manifest, and creates and removes its files."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from hotrows import Conflict, InvalidRequest, OutcomeUnknown, StorageError, Unavailable
from hotrows._common.files import sync_folder
from hotrows._common.formatting import brief, format_bytes
from hotrows_server._store.disk.file_watch import FileWatch
from hotrows_server._store.disk.manifest import (
    FILE_NAME,
    Difference,
    Manifest,
    file_number,
    upgrade_format_1,
)
from hotrows_server._store.disk.manifest_file import (
    MANIFEST,
    NEXT_MANIFEST,
    ManifestFile,
    NewerFormat,
    sizes_of_files,
)
from hotrows_server._store.disk.permissions import (
    DIRECTORY_MODE,
    FILE_MODE,
    make_private_directory,
    open_private,
    set_mode,
)
from hotrows_server._store.disk.threads import run_in_background
from hotrows_server._store.disk.throttling import ThrottledWriter, close_removed_file

_log = logging.getLogger("hotrows")

LOCK = "lock"
# A reshard's target has this folder until all the new shards are complete.
RESHARD_SCRATCH = "reshard-scratch"
RESHARD_RECEIPT = "resharded.json"
RESTORE = "restore the directory from a backup (see docs/storage.md)"

_open_directories: "weakref.WeakSet[Directory]" = weakref.WeakSet()


def _close_in_child() -> None:
    """Close the directories in a forked child, which could otherwise keep their locks forever."""
    for directory in _open_directories:
        directory._close()


os.register_at_fork(after_in_child=_close_in_child)


def _cause(error: OSError) -> str:
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def _close_all(descriptors: list[int]) -> None:
    for fd in descriptors:
        os.close(fd)


def _make_directories(path: Path) -> None:
    if not path.exists():
        _make_directories(path.parent)
        make_private_directory(path)
        sync_folder(path.parent)


class Directory:
    """A `Directory` is an open, locked data directory.

    It is safe to call from any thread, with one `commit` at a time. Files are opened relative to
    the locked descriptor, since the path may come to name another directory, such as a backup that
    is being restored.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, read_only: bool = False, reshard_target: bool = False
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
            raise InvalidRequest(f"the data directory must be a path, not {brief(path)}")
        self.path = Path(os.path.expanduser(path)).absolute()
        self.read_only = read_only
        self.errors = 0
        # Whether the last `commit` wrote its manifest but failed to sync it. A restart may then
        # find either the old manifest or the new one.
        self.sync_failed = False
        self.removed = False
        self.writer = ThrottledWriter()
        self._lock = threading.Lock()
        self._leased: set[str] = set()
        self._may_have_unused_files = True  # Listing thousands of files after each change is slow.
        try:
            if not read_only:
                _make_directories(self.path)
            self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise StorageError(f"cannot open data directory {self}: {_cause(error)}") from None
        self._watch = FileWatch(self.path, self._fd)
        self.manifest_file = ManifestFile(self._fd, self._watch)
        self._locked = [self._fd]
        self._close = weakref.finalize(self, _close_all, self._locked)
        self._close.atexit = False  # The last snapshot, at exit, may need the descriptor.
        try:
            with self.operation("open it"):
                self._take_lock()
                self.initial_manifest = None if reshard_target else self._read_manifest()
                numbers = [file_number(name) for name in self._files()]
        except BaseException:
            self.close()
            raise
        self._numbers = itertools.count(max(numbers, default=0) + 1)
        _open_directories.add(self)

    def __str__(self) -> str:
        return ascii(str(self.path))

    def fileno(self) -> int:
        return self._fd

    @property
    def lost(self) -> frozenset[str]:
        """The names of the needed files that another program has removed or changed."""
        return self._watch.lost

    def _take_lock(self) -> None:
        """Lock both the directory and a file in it.

        NFS shares only the locks of regular files between hosts. The directory's own lock covers
        a lock file that is deleted, or that cannot be created.
        """
        flags, kind = os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX
        if self.read_only:  # NFS gives an exclusive lock only on a file that is open for writing.
            flags, kind = os.O_RDONLY, fcntl.LOCK_SH
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._locked.append(open_private(LOCK, flags, dir_fd=self._fd))
            fcntl.flock(self._locked[-1], kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"data directory {self} is in use by another hotrows; stop that one, or give each "
                "a directory of its own"
            ) from None
        except OSError as error:
            # No process can hold a lock on a file that does not exist. A read-only server does not
            # create the file, and a server must still start on a full disk, so that tables can be
            # dropped.
            if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                raise

    def _names(self) -> list[str]:
        # Each listing needs its own descriptor, since threads cannot share a read position.
        with self.opened(".", os.O_RDONLY) as fd:
            return os.listdir(fd)

    def _files(self) -> list[str]:
        return [name for name in self._names() if FILE_NAME.fullmatch(name)]

    def has(self, name: str) -> bool:
        return self._watch.fault(name, None) is None

    def make_private(self) -> None:
        """Remove other users' access, which an older version, a copy or `mkdir` may allow."""
        fixed = MANIFEST, NEXT_MANIFEST, LOCK, RESHARD_RECEIPT
        names = set(self._names()) - {"lost+found", RESHARD_SCRATCH}
        own = {name for name in names if name in fixed or FILE_NAME.fullmatch(name)}
        for name in own:
            set_mode(name, FILE_MODE, dir_fd=self._fd)
        # A directory with other files may have other users. These bits also mark a shared one,
        # such as /tmp or a volume with a Kubernetes fsGroup.
        if own == names and not os.fstat(self._fd).st_mode & (stat.S_ISVTX | stat.S_ISGID):
            set_mode(self._fd, DIRECTORY_MODE)

    def read(self, name: str) -> bytes:
        with self.opened(name, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
            return file.read()

    def files_due_a_check(self) -> list[str]:
        return self._watch.next_turn()

    def check_files(self, names: Iterable[str] | None, damaged_log: str | None) -> None:
        """Update `lost` for the manifest and these files, or for all files if `names` is None.

        Raise StorageError if the directory itself has been removed.
        """
        with self.operation("look at it"):
            chosen = None if names is None else [MANIFEST, *names]
            self.errors += self._watch.check(chosen, damaged_log)
            self.removed = MANIFEST in self.lost and not os.fstat(self._fd).st_nlink
        self._check_usable()

    def _check_usable(self) -> None:
        if not self._close.alive:  # Another server may have locked the directory by now.
            raise Unavailable(f"data directory {self} is closed")
        if self.removed:
            raise StorageError(
                f"the files of data directory {self} have been removed; export the tables, and "
                "then restart the server"
            )

    def _read_manifest(self) -> Manifest | None:
        if self.has(RESHARD_SCRATCH):
            raise StorageError(f"{self} is from a reshard that did not finish; run it again")
        try:
            manifest, found_format, sizes = self.manifest_file.read()
        except FileNotFoundError:
            if self._files():
                raise StorageError(f"{self} has data but no {MANIFEST}; {RESTORE}") from None
            return None
        except NewerFormat as newer:
            raise StorageError(f"data directory {self} {newer}; upgrade hotrows") from None
        except ValueError as error:
            raise self.damaged(MANIFEST, str(error)) from None
        # A missing file that only a rollback needs must not keep the server from starting.
        for file in manifest.files(live_only=True):
            # Replay checks the size of a log, since it can offer to keep the log's start.
            size = None if file in manifest.logs else file.size
            if fault := self._watch.fault(file.name, size):
                raise StorageError(fault, advice=RESTORE)
        self._watch.watch(sizes)
        if found_format == 1:
            return upgrade_format_1(manifest, lambda name: os.stat(name, dir_fd=self._fd).st_mtime)
        return manifest

    def damaged(self, name: str, how: str, advice: str = RESTORE) -> StorageError:
        """Count an error, and return the exception that reports a damaged file."""
        self.errors += 1
        return StorageError(f"{str(self.path / name)!a} is damaged: {how}", advice=advice)

    @contextlib.contextmanager
    def operation(self, what: str) -> Iterator[None]:
        """Report an OSError in the body as a StorageError that says "cannot <what>"."""
        self._check_usable()
        try:
            yield
        except OSError as error:
            self.errors += 1
            raise StorageError(
                f"data directory {self}: cannot {what}: {_cause(error)}; nothing changed"
            ) from None

    @contextlib.contextmanager
    def opened(self, name: str, flags: int) -> Iterator[int]:
        fd = open_private(name, flags, dir_fd=self._fd)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def creating(self, name: str, *, sync_name: bool = True) -> Iterator[int]:
        """Yield a new file's descriptor. After the block, the file survives a power cut.

        Without `sync_name`, it does so only after the next `sync`, which many files can share.
        """
        with self.opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            yield fd
            os.fsync(fd)
        self._watch.remember(name)
        if sync_name:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._fd)

    def space(self) -> tuple[int, int]:
        """Return the file system's free bytes and total bytes."""
        stats = os.statvfs(self._fd)
        return stats.f_bavail * stats.f_frsize, stats.f_blocks * stats.f_frsize

    def require_space(self, size: int, what: str) -> None:
        """Raise if `size` bytes do not fit, since filling the disk would make writes fail too."""
        if size > (free := self.space()[0]):
            self.errors += 1
            raise StorageError(
                f"data directory {self} has no space for {what}: it takes {format_bytes(size)}, "
                f"and {format_bytes(free)} are free; nothing changed"
            )

    def commit(self, manifest: Manifest, difference: Difference | None = None) -> None:
        """Store a new manifest atomically and durably.

        `difference` says how it differs from the last one, which may be all that is written.

        Raise StorageError if nothing changed. Raise OutcomeUnknown and set `sync_failed` if the new
        manifest is in place but could not be synced.
        """
        with self.operation("write its manifest"):
            appended = difference if difference and self.manifest_file.append(difference) else None
            if not appended:
                self.manifest_file.replace(manifest)
        try:
            self.manifest_file.sync()
        except OSError as error:
            self.errors, self.sync_failed = self.errors + 1, True
            raise OutcomeUnknown(
                f"data directory {self}: cannot sync it: {_cause(error)}; the change applies if "
                "the server is restarted before the disk works again, and otherwise does not"
            ) from None
        with self._lock:
            if appended:
                self._watch.add({name: file.size for name, file in appended.new_files.items()})
            else:
                sizes = sizes_of_files(manifest) | {MANIFEST: self._watch.sizes[MANIFEST]}
                self._watch.watch(sizes)
                self._may_have_unused_files = True
            self.sync_failed = False

    def remove_unused_files(self) -> None:
        """Remove the files that are neither listed in the manifest nor protected by a lease."""
        with self._lock:
            due, self._may_have_unused_files = self._may_have_unused_files, False
        try:
            present = self._names() if due and self._close.alive else []
            with self._lock:
                kept, leased = self._watch.sizes, self._leased
                unlisted = [name for name in present if name not in kept and name not in leased]
                unused = [] if self.sync_failed else filter(FILE_NAME.fullmatch, unlisted)
            for name in unused:
                self._watch.forget(name)
                with contextlib.suppress(FileNotFoundError):
                    # Freeing the blocks is slow, and happens at the last close, so a background
                    # thread closes the file.
                    fd = os.open(name, os.O_PATH, dir_fd=self._fd)
                    try:
                        os.unlink(name, dir_fd=self._fd)
                    finally:
                        run_in_background(close_removed_file, fd)
        except OSError as error:
            self.errors, self._may_have_unused_files = self.errors + 1, True
            _log.warning("cannot remove old files from %s: %s", self, _cause(error))

    def close(self) -> None:
        if self._close.alive:
            for fd in self._locked:
                fcntl.flock(fd, fcntl.LOCK_UN)
            self._close()


class Lease(contextlib.AbstractContextManager["Lease"]):
    """A `Lease` names new files, and protects them from removal until it is closed.

    Closing it removes the files that the manifest does not list by then.
    """

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self._names: set[str] = set()

    def name(self, ending: str) -> str:
        with self.directory._lock:
            name = f"{next(self.directory._numbers):012}{ending}"
            self.directory._leased.add(name)
        self._names.add(name)
        return name

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        directory = self.directory
        with directory._lock:
            directory._leased -= self._names
            if any(name not in directory._watch.sizes for name in self._names):
                directory._may_have_unused_files = True
        directory.remove_unused_files()
