"""This module describes the workload of a run, and validates it in terms of the options."""

import math
from dataclasses import dataclass

from hotrows import InvalidRequest
from hotrows._common.scalars import integer
from hotrows._common.settings import MAX_DIM

_MAX_SECONDS = 30 * 86_400
# This is twice a server's default queue, so that a fixed rate can fill the queue.
_MAX_UNANSWERED = 2048
_MAX_UNANSWERED_BYTES = 512 << 20


def _check_range(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # This rejects NaN too.
        raise InvalidRequest(f"{option} must be a number from {low:g} to {high:,}, not {value:g}")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A `Workload` says which requests to send, how fast and for how long.

    Its field names are keys in the output of `--json`.
    """

    rows: int
    dim: int
    ids: int
    zipf_exponent: float | None
    """None for uniform ids."""
    update_share: float
    clients: int | None
    rate: float | None
    """Requests a second. Either this or `clients` is set."""
    processes: int
    warmup_seconds: float
    seconds: float
    timeout_seconds: float

    def __post_init__(self) -> None:
        integer("--rows", self.rows, 1, 2**48)
        integer("--dim", self.dim, 1, MAX_DIM)
        integer("--ids", self.ids, 1, 2**30)
        if self.zipf_exponent is not None:
            _check_range("--zipf-exponent", self.zipf_exponent, 0.001, 10)
        _check_range("--update-share", self.update_share, 0, 1)
        _check_range("--warmup", self.warmup_seconds, 0, _MAX_SECONDS)
        _check_range("--duration", self.seconds, 0.01, _MAX_SECONDS)
        _check_range("--timeout", self.timeout_seconds, 0.001, 3600)
        if self.clients is not None:
            integer("--clients", self.clients, 1, 4096)
        if self.rate is not None:
            _check_range("--rate", self.rate, 0.001, 10**9)
            if self.rate * self.seconds < 1:
                raise InvalidRequest(
                    f"--rate {self.rate:g} for --duration {self.seconds:g} is less than one request"
                )
        integer("--processes", self.processes, 1, 256)
        if self.clients is not None and self.processes > self.clients:
            raise InvalidRequest(
                f"--processes {self.processes} is more than --clients {self.clients}, "
                "so some would have no client to run"
            )

    @property
    def setup_seconds(self) -> float:
        """The timeout for calls before and after a run, as one lookup's is too short to connect."""
        return max(self.timeout_seconds, 5)

    @property
    def table_bytes(self) -> int:
        return self.rows * self.dim * 4

    @property
    def message_bytes(self) -> int:
        """The largest request or reply, as a server counts it against its limit."""
        row = self.dim * 4
        return self.ids * (row + 8 if self.update_share else max(row, 8))

    @property
    def max_unanswered(self) -> int:
        """How many requests one process may have in flight at a fixed rate."""
        total = min(_MAX_UNANSWERED, _MAX_UNANSWERED_BYTES // self.message_bytes)
        return max(2, total // self.processes)

    def updates_before(self, number: int) -> int:
        """Return how many of a process's first `number` requests are updates.

        Updates are spread evenly, so that requests which are never sent can be counted by op
        without a loop over them.
        """
        return math.floor(number * self.update_share)

    def op_of(self, number: int) -> str:
        updates = self.updates_before(number + 1) > self.updates_before(number)
        return "update" if updates else "lookup"

    @property
    def ops(self) -> list[str]:
        shares = {"lookup": 1 - self.update_share, "update": self.update_share}
        return [op for op, share in shares.items() if share]
