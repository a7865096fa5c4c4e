"""This module defines the asyncio table handle."""

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrows._common.chunks import ScanConsumer
from hotrows._common.dtypes import FLOATS, float_code
from hotrows._common.ops import Delete, Lookup, Missing, Mode, Pool, Put, Update
from hotrows._common.planning.plan import plan_lookup
from hotrows._common.planning.search import Metric, SearchResult, plan_search
from hotrows._common.results import ReadResult, TableInfo, Version, table_info
from hotrows._common.scalars import seconds
from hotrows._files.scan_consumers import ArrayCollector, FileExporter
from hotrows.v1 import hotrows_pb2 as pb

if TYPE_CHECKING:
    from hotrows._client import Client


class Table:
    """A `Table` is a handle to the table that currently has a given name. It can be pickled."""

    # Otherwise Python would iterate by calling __getitem__ with 0, 1, 2 and so on.
    __iter__ = __reversed__ = None

    def __init__(self, client: "Client", name: str) -> None:
        self._client = client
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    async def lookup(
        self,
        ids: ArrayLike,
        *,
        missing: Missing = "init",
        padding_id: int | str | None = None,
        dtype: DTypeLike = "float32",
        out: NDArray[Any] | None = None,
        timeout: float | None = None,
    ) -> ReadResult:
        """Read rows of shape ids.shape + (dim,).

        An absent key reads as its initial row, raises KeyNotFound with `missing="error"`, or is
        zeros with `"skip"`. In a dense table, an id out of range is an InvalidRequest or skipped.
        `padding_id` reads as zeros, whether or not the table has it.

        `out` is an array of that shape and dtype to put the rows in.
        """
        # This is `Client.read` of one Lookup, without the op object and with the deadline inlined,
        # because each Python call adds to a small lookup's latency.
        client, transport = self._client, self._client._transport
        deadline = time.monotonic() + (client._timeout if timeout is None else seconds(timeout))
        plan = plan_lookup(self._name, ids, missing, padding_id, dtype, out, transport.to_array)
        return (await transport.read([plan], deadline))[0]

    async def pool(
        self,
        ids: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        mode: Mode = "sum",
        weights: ArrayLike | None = None,
        padding_id: int | str | None = None,
        missing: Missing = "init",
        out: NDArray[Any] | None = None,
        timeout: float | None = None,
    ) -> ReadResult:
        """Read a float32 row for each bag of ids, as `torch.nn.functional.embedding_bag` would.

        Give bags by `lengths`, by `offsets` (one more than there are bags), as 2-D ids or as a list
        of lists. An empty bag is zeros. `weights`, one for each id, need `mode="sum"`. `out` is a
        float32 array of shape (bags, dim) to put the rows in.
        """
        op = Pool(
            self._name,
            ids,
            lengths=lengths,
            offsets=offsets,
            mode=mode,
            weights=weights,
            padding_id=padding_id,
            missing=missing,
            out=out,
        )
        return (await self._client.read([op], timeout=timeout))[0]

    async def search(
        self,
        queries: ArrayLike | Lookup | Pool,
        *,
        k: int = 10,
        metric: Metric = "dot",
        exclude: ArrayLike | Iterable[Any] | None = None,
        timeout: float | None = None,
    ) -> SearchResult:
        """Find each query's k best rows, exactly. Ties break by key, the lowest first.

        `queries` has shape (queries, dim), or (dim,) for one. A Lookup or a Pool is read at the
        search's own version. The highest "dot" or "cosine" is best, and the lowest "l2", which is
        the squared distance. `exclude` has a list of keys to leave out for each query.
        """
        transport, deadline = self._client._transport, self._client._deadline(timeout)
        plan = plan_search(self._name, queries, k, metric, exclude, transport.to_array)
        return await transport.search(plan, deadline)

    async def put(
        self, ids: ArrayLike, rows: ArrayLike, *, timeout: float | None = None
    ) -> Version:
        """Set rows, and return the new version. The last of duplicate ids wins."""
        return await self._client.write([Put(self._name, ids, rows)], timeout=timeout)

    async def update(
        self,
        ids: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        timeout: float | None = None,
    ) -> Version:
        """Sum each row's gradients, take one optimizer step, and return the new version."""
        return await self._client.write([Update(self._name, ids, grads, lr=lr)], timeout=timeout)

    async def delete(self, ids: ArrayLike, *, timeout: float | None = None) -> Version:
        """Remove the keys that are present, with their optimizer state; return the new version."""
        return await self._client.write([Delete(self._name, ids)], timeout=timeout)

    async def info(self, *, timeout: float | None = None) -> TableInfo:
        """Return the table's settings and size."""
        request = pb.GetTableRequest(name=self._name)
        return table_info(await self._client._call("GetTable", request, timeout))

    async def to_numpy(
        self, *, dtype: DTypeLike = "float32", timeout: float | None = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return all keys, sorted, and their rows, as of one version, whatever the table's size.

        The client's own timeout covers only reaching the server.
        """
        arrays = ArrayCollector(self.name, FLOATS[float_code(dtype)])
        await self._scan(False, arrays, timeout)
        return arrays.keys, arrays.rows

    async def export(
        self,
        path: str | os.PathLike[str],
        *,
        state: bool = False,
        format: str | None = None,
        timeout: float | None = None,
    ) -> Version:
        """Write one version of the table to a file atomically, and return that version.

        The extension gives the format: .safetensors, .npy, .parquet, .csv, .tsv, or word2vec's .txt
        and .bin. With `state`, a safetensors file has all that training needs to resume.

        The client's own timeout covers only reaching the server.
        """
        from hotrows._files.target import ExportTarget  # A late import keeps `import hotrows` fast.

        offload = self._client._transport.waiter.offload
        target = await offload(ExportTarget, path, format, bool(state))
        file = FileExporter(target, self._name, bool(state))
        try:
            await self._scan(bool(state), file, timeout)
            await offload(target.commit)
        finally:
            target.discard()
        return file.version

    async def _scan(self, state: bool, into: ScanConsumer, timeout: float | None) -> None:
        reach_by, deadline = self._client._long_deadlines(timeout)
        request = pb.ScanRequest(table=self._name, state=state)
        await self._client._transport.scan(request, into, reach_by, deadline)

    async def __getitem__(self, ids: ArrayLike) -> NDArray[Any]:
        """Return the rows of a lookup. An absent key raises."""
        return (await self.lookup(ids, missing="error")).rows

    def __repr__(self) -> str:
        return f"<hotrows table {self._name!r} of {self._client._transport}>"
