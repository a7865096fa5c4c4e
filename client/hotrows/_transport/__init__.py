"""How a client reaches an engine. Deadlines are on `time.monotonic`, and may be infinite."""

from typing import Any, Protocol

from hotrows._arrays import Array
from hotrows._compute import Input
from hotrows._plan import Plan
from hotrows._results import ReadResult
from hotrows._scan import Scan
from hotrows.v1 import hotrows_pb2 as pb


class Transport(Protocol):
    """One that serves the blocking client blocks in these methods, and never suspends."""

    def adopt(self, value: Any) -> Array:
        """Turn anything array-like into an array that this transport can carry."""

    async def read(self, plans: list[Plan], deadline: float) -> list[ReadResult]: ...

    async def write(self, plans: list[Plan], write_id: str | None, deadline: float) -> int: ...

    async def compute(
        self, operator: pb.Operator, inputs: list[Input], deadline: float
    ) -> list[Array]: ...

    async def call(self, method: str, request: Any, deadline: float) -> Any:
        """Run one of the service's administrative methods."""

    async def scan(self, table: str, into: Scan, reach_by: float, deadline: float) -> None: ...

    async def close(self) -> None: ...
