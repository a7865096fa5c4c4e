"""What the owner and its workers share: a little memory, and how each worker is to start."""

import mmap
import os
from dataclasses import dataclass, field

from hotrows._wire.lane_frames import LaneOffer
from hotrows_server._grpc.options import MOST_WORKERS, ServerOptions
from hotrows_server._metrics.counters import COUNTERS_BYTES, RequestCounters

LISTENING = b"listening\n"  # All that a worker says, unless it says why it cannot start.

_READY, _EPOCH, _QUEUED, _QUEUED_BYTES, _HEARTBEATS = range(5)
_FIELDS_BYTES = 8 * (_HEARTBEATS + MOST_WORKERS)


class SharedState:
    """The owner's notices, and each worker's pulse and tally. It is no file in /dev/shm."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = memoryview(mmap.mmap(fd, 0))
        self._fields = self._memory[:_FIELDS_BYTES].cast("Q")

    @classmethod
    def create(cls, workers: int) -> "SharedState":
        fd = os.memfd_create("hotrows-board")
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
    """Its sockets are abstract Unix ones, which leave nothing behind, and need the key."""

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
    number: int
    options: ServerOptions
    owner: OwnerInfo
    shared_fd: int
    lane: LaneOffer | str = field(repr=False)
    max_message_bytes: int
    queue_limit: tuple[int, int]
    shards: int
