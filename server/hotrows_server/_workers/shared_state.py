"""What the owner and its workers share: a little memory, and how each worker is to start."""

import mmap
import os
from dataclasses import dataclass, field

from hotrows._wire.lane_frames import LaneOffer
from hotrows_server._grpc.options import MOST_WORKERS, ServerOptions
from hotrows_server._metrics.counters import TALLY_BYTES, RequestCounters

LISTENING = b"listening\n"  # All that a worker says, unless it says why it cannot start.

_READY, _EPOCH, _QUEUED, _QUEUED_BYTES, _BEATS = range(5)
_NOTICES_BYTES = 8 * (_BEATS + MOST_WORKERS)


class SharedState:
    """The owner's notices, and each worker's pulse and tally. It is no file in /dev/shm."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = memoryview(mmap.mmap(fd, 0))
        self._notices = self._memory[:_NOTICES_BYTES].cast("Q")

    @classmethod
    def make(cls, workers: int) -> "SharedState":
        fd = os.memfd_create("hotrows-board")
        os.ftruncate(fd, _NOTICES_BYTES + workers * TALLY_BYTES)
        return cls(fd)

    def tally(self, worker: int) -> RequestCounters:
        return RequestCounters(self._memory[_NOTICES_BYTES + worker * TALLY_BYTES :][:TALLY_BYTES])

    def open(self, epoch: int) -> None:
        self._notices[_EPOCH] = epoch
        self._notices[_READY] = True

    def ready(self) -> bool:
        return bool(self._notices[_READY])

    def epoch(self) -> int:
        return self._notices[_EPOCH]

    def beat(self, worker: int) -> None:
        self._notices[_BEATS + worker] += 1

    def beats(self, worker: int) -> int:
        return self._notices[_BEATS + worker]

    def post_queue_load(self, load: tuple[int, int]) -> None:
        self._notices[_QUEUED], self._notices[_QUEUED_BYTES] = load

    def queue_load(self) -> tuple[int, int]:
        return self._notices[_QUEUED], self._notices[_QUEUED_BYTES]


@dataclass(frozen=True)
class Owner:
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
    owner: Owner
    board_fd: int
    lane: LaneOffer | str = field(repr=False)
    max_message_bytes: int
    queue_limit: tuple[int, int]
    shards: int
