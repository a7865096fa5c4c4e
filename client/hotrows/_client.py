"""This module defines the asyncio client, whose code the blocking client also runs."""

import math
import time
from collections.abc import Iterable
from typing import Any, Self, Unpack

from numpy.typing import DTypeLike

from hotrows._common import scalars
from hotrows._common.errors import InvalidRequest, Timeout, Unavailable
from hotrows._common.ops import ReadOp, WriteOp
from hotrows._common.optimizers import Optimizer
from hotrows._common.planning.compute import plan_inputs, plan_operator
from hotrows._common.planning.plan import plan_reads, plan_writes
from hotrows._common.results import ReadResult, Release, Version
from hotrows._common.settings import Init, KeyType, Placement, Settings
from hotrows._draft import Draft
from hotrows._files.load_options import LoadOptions
from hotrows._files.source import Source
from hotrows._model import Model
from hotrows._table import Table
from hotrows._transport import Transport
from hotrows.v1 import hotrows_pb2 as pb


class Client:
    """A `Client` is a connection to a server or a cluster, as `connect` returns it.

    It reconnects when a server restarts.

    Every `timeout` is in seconds, and covers the whole call, including retries. None means the
    client's own timeout.
    """

    def __init__(self, transport: Transport, timeout: float | None) -> None:
        self._transport = transport
        self._timeout = scalars.seconds(timeout)

    @property
    def transport(self) -> str:
        """How data travels now: "lane", "grpc: " and why, or "in-process"."""
        return self._transport.describe()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else scalars.seconds(timeout))

    def _long_deadlines(self, timeout: float | None) -> tuple[float, float]:
        """Return a long call's deadlines for reaching the server and for finishing.

        Without a `timeout`, the second is infinite.
        """
        reach_by = self._deadline(timeout)
        return reach_by, math.inf if timeout is None else reach_by

    async def _call(self, method: str, request: Any, timeout: float | None) -> Any:
        return await self._transport.call(method, request, self._deadline(timeout))

    async def read(
        self, ops: Iterable[ReadOp], *, timeout: float | None = None
    ) -> list[ReadResult]:
        """Run `Lookup`, `Pool` and `Features` ops in one round trip and at one version."""
        deadline = self._deadline(timeout)
        return await self._transport.read(plan_reads(ops, self._transport.to_array), deadline)

    async def write(
        self, ops: Iterable[WriteOp], *, write_id: str | None = None, timeout: float | None = None
    ) -> Version:
        """Apply all the ops under one new version, which is returned, or none of them.

        The ops on one table must be of one kind and have one `lr`. They count as one op.

        A write applies once, however often the SDK has to send it. Name it with a `write_id` to
        send it again yourself: the same write then returns its first version, and any other write
        under that id is a Conflict.
        """
        deadline = self._deadline(timeout)
        if write_id is not None:
            write_id = scalars.write_id(write_id)
        plans = plan_writes(ops, self._transport.to_array)
        return await self._transport.write(plans, write_id, deadline)

    async def compute(
        self, op: str, /, *inputs: Any, timeout: float | None = None, **attributes: Any
    ) -> Any:
        """Run one dense op on the server, by its ONNX name and with ONNX's attributes.

        An input is an array, None for an optional one, or a read op or a `Stack`, whose rows stay
        on the device. Returns an array, or a tuple if the op has several outputs.
        """
        deadline = self._deadline(timeout)
        operator = plan_operator(op, attributes)
        planned = plan_inputs(inputs, self._transport.to_array)
        outputs = await self._transport.compute(operator, planned, deadline)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    async def create_table(
        self,
        name: str,
        *,
        dim: int,
        num_rows: int | None = None,
        key_type: KeyType = "int64",
        dtype: DTypeLike = "float32",
        placement: Placement = "device",
        cache_bytes: int = 0,
        init: Init | None = None,
        optimizer: Optimizer | None = None,
        exist_ok: bool = False,
        timeout: float | None = None,
    ) -> Table:
        """Create a table. By default its rows start as zeros and are trained by SGD.

        With `num_rows` it is dense, with ids 0 to `num_rows` - 1. Without, it takes any key of its
        `key_type`, and grows. `placement="host"` keeps the rows in host memory, and the most read
        of them on the GPU too, within `cache_bytes`.

        Raises Conflict if the name is taken, unless `exist_ok` is set and the settings match.
        """
        name = scalars.table_name(name)
        try:
            settings = Settings.checked(
                dim=dim,
                num_rows=num_rows,
                key_type=key_type,
                dtype=dtype,
                placement=placement,
                cache_bytes=cache_bytes,
                init=init,
                optimizer=optimizer,
            )
            message = settings.to_proto()
        except InvalidRequest as error:
            raise error._with(table=name) from None
        request = pb.CreateTableRequest(name=name, settings=message, exist_ok=bool(exist_ok))
        await self._call("CreateTable", request, timeout)
        return Table(self, name)

    async def table(self, name: str, *, timeout: float | None = None) -> Table:
        """Return a handle for a table, or raise NotFound."""
        table = Table(self, scalars.table_name(name))
        await table.info(timeout=timeout)
        return table

    async def tables(self, *, timeout: float | None = None) -> list[str]:
        """Return the names of all tables, sorted."""
        return [table.name for table in (await self._status(timeout=timeout)).tables]

    async def drop_table(self, name: str, *, timeout: float | None = None) -> None:
        """Remove a table and free its memory, or raise NotFound."""
        request = pb.DropTableRequest(name=scalars.table_name(name))
        await self._call("DropTable", request, timeout)

    async def load(
        self,
        name: str,
        source: Any,
        *,
        replace: bool = False,
        timeout: float | None = None,
        **options: Unpack[LoadOptions],
    ) -> Table:
        """Fill a table from a file, a folder or an array. It is switched in once it is complete.

        The format, dim, header and type of key are detected. The options can override them, and
        also accept the settings of `create_table`. A source without keys makes a dense table,
        unless `keys` gives them. With `replace`, the new table replaces any table of this name and
        inherits the settings that were not given.

        The client's own timeout covers only reaching the server.
        """
        await self._load(name, source, replace, timeout, options)
        return Table(self, name)

    async def _load(
        self, name: str, source: Any, replace: bool, timeout: float | None, options: LoadOptions
    ) -> Source:
        async with Draft(self, None, timeout) as draft:
            return await draft._load(name, source, bool(replace), None, options)

    async def load_model(
        self,
        name: str,
        source: Any,
        *,
        dtype: DTypeLike | None = None,
        replace: bool = False,
        timeout: float | None = None,
    ) -> Model:
        """Put a model on the server, under a new version. It is switched in once it can run.

        `source` is an ONNX file (its path, its bytes, or a binary file object such as a BytesIO), a
        ModelProto, torch's ONNXProgram or a `dense.nn.Sequential`. With `dtype="float16"`, its
        matrix products are stored and computed in float16.
        Raises Conflict if the name is taken, unless `replace` is set.

        The client's own timeout covers only reaching the server.
        """
        async with Draft(self, None, timeout) as draft:
            await draft._load_model(name, source, dtype, bool(replace), None)
        return Model(self, name)

    async def model(self, name: str, *, timeout: float | None = None) -> Model:
        """Return a handle for a model, or raise NotFound."""
        model = Model(self, scalars.table_name(name, "model"))
        await model.info(timeout=timeout)
        return model

    async def models(self, *, timeout: float | None = None) -> list[str]:
        """Return the names of all models, sorted."""
        return [model.name for model in (await self._status(timeout=timeout)).models]

    async def drop_model(self, name: str, *, timeout: float | None = None) -> None:
        """Remove a model and free its memory, or raise NotFound."""
        request = pb.DropModelRequest(name=scalars.table_name(name, "model"))
        await self._call("DropModel", request, timeout)

    def publish(self, name: str, *, timeout: float | None = None) -> Draft:
        """Return a draft for a `with` block. Its tables and models switch in at one version.

        The client's own timeout covers only reaching the server.
        """
        return Draft(self, scalars.table_name(name, "release"), timeout)

    async def releases(self, *, timeout: float | None = None) -> list[Release]:
        """Return what has been published, the newest first."""
        return await self._transport.releases(self._deadline(timeout))

    async def rollback(
        self, name: str, *, force: bool = False, timeout: float | None = None
    ) -> Version:
        """Undo the newest release, and return the version at which that happened.

        The tables and models that it replaced return to their state just before the release, and
        those that it added are dropped. Writes made to them since the release are discarded.
        Rolling back again does nothing.

        If that would destroy a table or a model that was made after the release, this raises
        Conflict and changes nothing, unless `force` is true.
        """
        request = pb.RollbackRequest(release=scalars.table_name(name, "release"), force=bool(force))
        return await self._long_call("Rollback", request, timeout)

    async def snapshot(self, *, timeout: float | None = None) -> Version:
        """Save every table that has changed, remove the logs, and return the version saved."""
        return await self._long_call("Snapshot", pb.SnapshotRequest(), timeout)

    async def _long_call(self, method: str, request: Any, timeout: float | None) -> Version:
        """Make a call that has no time limit by default once it has reached the server."""
        reach_by, deadline = self._long_deadlines(timeout)
        version: Version = (await self._transport.call(method, request, deadline, reach_by)).version
        return version

    async def wait_ready(self, *, timeout: float | None = None) -> None:
        """Return once the server answers, or raise Unavailable."""
        deadline = self._deadline(timeout)
        try:
            await self._status(timeout=timeout)
        except Timeout:
            raise Unavailable(f"{self._transport} did not become ready in time") from None
        await self._transport.wait_for_lane(deadline)

    async def _reach(self) -> None:
        await self._transport.reach(self._deadline(None))

    async def _wait_for_lane(self) -> None:
        await self._transport.wait_for_lane(self._deadline(None))

    async def _status(self, *, timeout: float | None = None) -> pb.Status:
        status: pb.Status = await self._call("GetStatus", pb.GetStatusRequest(), timeout)
        return status

    async def _shard_statuses(self) -> dict[str, pb.Status]:
        """Return each shard's status by its address, in shard order. It is empty without shards."""
        return await self._transport.shard_statuses(self._deadline(None))

    async def _metrics(self, *, timeout: float | None = None) -> str:
        """Return a server's metrics in the Prometheus text format."""
        reply: pb.Metrics = await self._call("GetMetrics", pb.GetMetricsRequest(), timeout)
        return reply.text

    async def close(self) -> None:
        """Release the connection. Later calls raise Unavailable."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<hotrows client of {self._transport}>"
