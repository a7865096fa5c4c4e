"""This module defines what the owner shares with its workers: some memory, and their settings."""

import mmap
import os
from dataclasses import dataclass, field

from hotrows_server._grpc.lanes import LaneOffers
from hotrows_server._grpc.options import MAX_WORKERS, ServerOptions
from hotrows_server._metrics.counters import COUNTERS_BYTES, RequestCounters

# A worker sends the owner this message, or else the reason that it cannot start.
LISTENING = b"listening\n"

_READY, _EPOCH, _QUEUED, _QUEUED_BYTES, _HEARTBEATS = range(5)
_FIELDS_BYTES = 8 * (_HEARTBEATS + MAX_WORKERS)


class SharedState:
    """A `SharedState` is memory that the owner and all of its workers map.

    The owner writes whether it is ready, its epoch and its queue's load. Each worker writes its
    heartbeat and its request counters. The memory is a memfd, so it takes no space in /dev/shm.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = memoryview(mmap.mmap(fd, 0))
        self._fields = self._memory[:_FIELDS_BYTES].cast("Q")

    @classmethod
    def create(cls, workers: int) -> "SharedState":
        fd = os.memfd_create("hotrows-shared-state")
        os.ftruncate(fd, _FIELDS_BYTES + workers * COUNTERS_BYTES)
        return cls(fd)

    def counters(self, worker: int) -> RequestCounters:
        return RequestCounters(
            self._memory[_FIELDS_BYTES + worker * COUNTERS_BYTES :][:COUNTERS_BYTES]
        )

    def mark_ready(self, epoch: int) -> None:
        self._fields[_EPOCH] = epoch
        self._fields[_READY] = True

    def ready(self) -> bool:
        return bool(self._fields[_READY])

    def epoch(self) -> int:
        return self._fields[_EPOCH]

    def heartbeat(self, worker: int) -> None:
        self._fields[_HEARTBEATS + worker] += 1

    def heartbeats(self, worker: int) -> int:
        return self._fields[_HEARTBEATS + worker]

    def set_queue_load(self, load: tuple[int, int]) -> None:
        self._fields[_QUEUED], self._fields[_QUEUED_BYTES] = load

    def queue_load(self) -> tuple[int, int]:
        return self._fields[_QUEUED], self._fields[_QUEUED_BYTES]


@dataclass(frozen=True)
class OwnerInfo:
    """An `OwnerInfo` tells a worker how to reach the owner.

    The owner listens on abstract Unix sockets, which leave no file behind. Both require the key.
    """

    pid: int
    name: str
    key: str = field(repr=False)

    @property
    def grpc_address(self) -> str:
        return f"unix-abstract:{self.name}-grpc"

    @property
    def lane_address(self) -> str:
        return f"\0{self.name}-lanes"


@dataclass(frozen=True)
class WorkerConfig:
    """A `WorkerConfig` holds the settings that the owner sends to a new worker."""

    number: int
    options: ServerOptions
    owner: OwnerInfo
    shared_fd: int
    lane: LaneOffers | str = field(repr=False)
    max_message_bytes: int
    queue_limit: tuple[int, int]
    shards: int
