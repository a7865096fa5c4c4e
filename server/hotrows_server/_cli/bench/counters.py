"""This module counts a run's latencies and errors, in memory that does not grow with its length."""

import bisect
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

_BUCKETS_PER_E = 200  # Each bucket is 0.5% wider than the last.
_SHORTEST = 1e-6

LATE_SECONDS = 0.01
"""A request counts as late if it is sent more than this long after it was due."""
UNSENT = "Unsent"
"""This is the error name for a request that timed out before it could be sent."""


@dataclass
class Histogram:
    """A `Histogram` counts durations in logarithmic buckets."""

    buckets: Counter[int] = field(default_factory=Counter)
    longest: float = 0.0

    def add(self, seconds: float) -> None:
        self.buckets[math.ceil(math.log(max(seconds, _SHORTEST)) * _BUCKETS_PER_E)] += 1
        self.longest = max(self.longest, seconds)

    def merge(self, other: "Histogram") -> None:
        self.buckets += other.buckets
        self.longest = max(self.longest, other.longest)

    @property
    def count(self) -> int:
        return self.buckets.total()

    def steps(self) -> tuple[list[float], list[int]]:
        """Return each bucket's upper bound, and the cumulative count up to that bound."""
        order = sorted(self.buckets)
        bounds = [min(math.exp(bucket / _BUCKETS_PER_E), self.longest) for bucket in order]
        return bounds, list(itertools.accumulate(self.buckets[bucket] for bucket in order))

    def quantile(self, share: float, failed: int = 0) -> float | None:
        """Return a quantile, counting `failed` more requests as infinitely slow.

        Return None if the quantile falls among the failed requests.
        """
        bounds, counts = self.steps()
        # Round before the ceiling, since 0.999 * 1000 must not come to more than 999.
        at = bisect.bisect_left(counts, math.ceil(round(share * (self.count + failed), 6)))
        return bounds[at] if at < len(bounds) else None


@dataclass
class OpCounters:
    """An `OpCounters` holds the results of one kind of request, lookups or updates."""

    latency: Histogram = field(default_factory=Histogram)
    """This covers only the requests that were answered."""
    errors: Counter[str] = field(default_factory=Counter)
    answered_in_time: int = 0
    """This counts the answers within the measured period, whenever their requests were due."""


@dataclass
class LoadCounters:
    """A `LoadCounters` holds the results of one sending process, or of all of them merged."""

    ops: dict[str, OpCounters]
    examples: dict[str, str] = field(default_factory=dict)
    """This has one example message for each name of error."""
    busy_share: float = 0.0
    """This is the share of one core that the busiest process used."""
    # The remaining fields are used only at a fixed rate.
    send_delay: Histogram = field(default_factory=Histogram)
    late: int = 0
    waited_for_answers: bool = False
    """Whether sending ever had to wait for an answer."""

    def merge(self, other: "LoadCounters") -> None:
        for op, theirs in other.ops.items():
            self.ops[op].latency.merge(theirs.latency)
            self.ops[op].errors += theirs.errors
            self.ops[op].answered_in_time += theirs.answered_in_time
        self.examples |= other.examples
        self.busy_share = max(self.busy_share, other.busy_share)
        self.send_delay.merge(other.send_delay)
        self.late += other.late
        self.waited_for_answers |= other.waited_for_answers

    @property
    def answered(self) -> int:
        return sum(op.latency.count for op in self.ops.values())

    @property
    def errors(self) -> Counter[str]:
        return sum((op.errors for op in self.ops.values()), Counter[str]())
