"""The catalog, and the one way in for changes."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import hotrows
from hotrows import Conflict, InvalidRequest
from hotrows._settings import Settings
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server import _native
from hotrows_server._compute import Computer
from hotrows_server._store.scan import TableCopy
from hotrows_server._store.settings import differences, native_settings
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDNN

# Table names are metric labels, so there must be a bound on them.
MAX_TABLES = 4096


class Entry(NamedTuple):
    name: str
    settings: Settings
    table: _native.Table

    def info(self) -> pb.TableInfo:
        counts = self.table.counts()
        placed = {
            "device": counts["index_bytes"] + counts["cache_bytes"],
            "host": counts["text_bytes"],
        }
        placed[self.settings.placement] += counts["row_bytes"] + counts["state_bytes"]
        return pb.TableInfo(
            name=self.name,
            settings=self.settings.to_proto(),
            size=counts["size"],
            steps=counts["steps"],
            row_bytes=counts["row_bytes"],
            state_bytes=counts["state_bytes"],
            index_bytes=counts["index_bytes"],
            device_bytes=placed["device"],
            host_bytes=placed["host"],
        )

    def scan(self, timeout: float) -> TableCopy:
        return TableCopy(self.table, self.settings, timeout)


class Store:
    """Safe to call from any thread. Reads go straight to `engine`, and dense ops to `computer`."""

    def __init__(self, engine: _native.Engine) -> None:
        self.engine = engine
        self.computer = Computer(engine)
        self._started = time.monotonic()
        # Replaced, never changed, so that reading it need not wait for a large table to be made.
        self._entries: dict[str, Entry] = {}
        self._changing = threading.Lock()

    def submit_writes(self, jobs: list[_native.Job], patience: float) -> None:
        """Start checked and reserved writes, which apply in this order."""
        self.engine.submit(jobs, patience)

    def write(self, plans: Sequence[tuple[Any, ...]], write_id: str | None, timeout: float) -> int:
        """Apply a write from this process, and return its version."""
        return self.engine.run(plans, True, timeout, None, write_id or "")

    def create_table(self, request: pb.CreateTableRequest) -> pb.TableInfo:
        name = request.name
        _native.check_table_name(name)
        settings = Settings.from_proto(request.settings)
        with self._changing:
            if (existing := self._entries.get(name)) is not None:
                if not request.exist_ok:
                    raise Conflict(f"table '{name}' already exists; pass exist_ok=True, or drop it")
                if different := differences(existing.settings, settings):
                    raise Conflict(f"table '{name}' already exists, but {'; '.join(different)}")
                return existing.info()
            if len(self._entries) >= MAX_TABLES:
                raise InvalidRequest(f"there are {MAX_TABLES} tables, which is the limit; drop one")
            table = self.engine.create_table(name, native_settings(settings, name))
            entry = Entry(name, settings, table)
            self._entries = {**self._entries, name: entry}
        return entry.info()

    def drop_table(self, request: pb.DropTableRequest) -> pb.DropTableReply:
        with self._changing:
            self.entry(request.name)
            self._entries = {k: v for k, v in self._entries.items() if k != request.name}
            # Last, so that the memory is freed without the GIL.
            self.engine.drop_table(request.name)
        return pb.DropTableReply()

    def get_table(self, request: pb.GetTableRequest) -> pb.TableInfo:
        return self.entry(request.name).info()

    def get_status(self, _: pb.GetStatusRequest) -> pb.Status:
        free, total = self.engine.memory()
        return pb.Status(
            server_version=hotrows.__version__,
            device=self.engine.device,
            device_name=self.engine.device_name,
            memory_total_bytes=total,
            memory_free_bytes=free,
            version=self.engine.version,
            uptime_seconds=time.monotonic() - self._started,
            max_message_bytes=self.engine.max_message_bytes,
            epoch=self.engine.epoch,
            matmul=self.computer.runs_on(CUBLASLT),
            convolution=self.computer.runs_on(CUDNN),
            tables=[entry.info() for entry in self.entries()],
        )

    def entries(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: entry.name)

    def entry(self, name: str) -> Entry:
        if (entry := self._entries.get(name)) is None:
            _native.refuse_table(name)
        return entry


class Method(NamedTuple):
    """An administrative method of the service."""

    op: str
    request_type: Any
    run: Callable[[Store, Any], Any]
    changes: bool


METHODS = {
    "CreateTable": Method("create_table", pb.CreateTableRequest, Store.create_table, True),
    "DropTable": Method("drop_table", pb.DropTableRequest, Store.drop_table, True),
    "GetTable": Method("get_table", pb.GetTableRequest, Store.get_table, False),
    "GetStatus": Method("get_status", pb.GetStatusRequest, Store.get_status, False),
}
