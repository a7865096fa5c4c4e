"""This module is the entry point for all that changes or describes the catalog."""

import threading
import time
import weakref
from collections.abc import Callable

import hotrows
from hotrows import Conflict, Denied, InvalidRequest
from hotrows._common.errors import Reason
from hotrows._common.settings import Settings
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server import _native
from hotrows_server._models import Runner
from hotrows_server._models.compute import ComputeRunner
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change, LoadedTable
from hotrows_server._store.draft import Draft
from hotrows_server._store.entry import TableEntry, creation_stamp, describe_differences
from hotrows_server._store.maintenance import StorageConfig, StorageMaintenance
from hotrows_server._store.pacing import paced
from hotrows_server._store.releases import ReleaseManager
from hotrows_server._store.shard_identity import ShardIdentity
from hotrows_server._store.switches import ShardSwitches
from hotrows_server._store.uploads import UploadBudget
from hotrows_server.dense._backends.libraries import CUBLASLT, CUDNN


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Wrap a bound method without keeping its object alive.

    A reference cycle would keep a closed engine's memory allocated until the garbage collector ran.
    """
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call


class Store:
    """A `Store` creates, loads, drops, saves and describes a server's tables and models.

    It is safe to call from any thread once it is `ready`. Reads and writes go straight to `engine`,
    which logs the writes. Dense ops go to `compute_runner`, and runs of models go to `runner`.
    """

    def __init__(
        self,
        engine: _native.Engine,
        storage: StorageConfig | None = None,
        identity: ShardIdentity | None = None,
    ) -> None:
        self.engine = engine
        self.compute_runner = ComputeRunner(engine)
        directory = storage.directory if storage else None
        self.catalog = Catalog(engine, self.compute_runner, directory, identity)
        self.runner = Runner(self.compute_runner, self.catalog.model)
        self.catalog.on_models_retired = _weakly(self.runner.forget)
        self.maintenance = StorageMaintenance(self.catalog, storage) if storage else None
        snapshots = self.maintenance.snapshots if self.maintenance else None
        self.releases = ReleaseManager(self.catalog, snapshots)
        self.switches = ShardSwitches(self.catalog, self.releases)
        self.is_shard = identity is not None
        self.entry = self.catalog.entry
        self.ready = storage is None
        self._started = time.monotonic()
        self._drafts: list[weakref.ref[Draft]] = []
        self._budget = UploadBudget()
        self._create_lock = threading.RLock()  # This is taken before the catalog's lock.

    def open(self) -> None:
        """Recover the tables and models in the data directory, if there is one."""
        if self.maintenance is not None:
            self.maintenance.open()
        self.ready = True

    def close(self) -> None:
        """Take a last snapshot, and unlock the data directory."""
        try:
            if self.maintenance is not None:
                self.maintenance.close()
        finally:
            self.runner.forget()

    def create_table(
        self, request: pb.CreateTableRequest, cancellation: Cancellation
    ) -> pb.TableInfo:
        name, catalog = request.name, self.catalog
        _native.check_name(name, "table")
        settings = Settings.from_proto(request.settings)
        # A large table takes seconds to initialise, so that is done without the catalog's lock. Two
        # calls for one name must still not both allocate it.
        with cancellation.holding(self._create_lock):
            if existing := self._existing_table(request, settings):
                return existing.info()
            settings.check_initial_rows_fit(name)
            catalog.check_table_count(name)
            entry = TableEntry.make(self.engine, name, settings, cancellation)
            entry.table.stamp = creation_stamp(settings, request.stamp) if self.is_shard else 0
            with cancellation.holding(catalog.lock):
                if existing := self._existing_table(request, settings):  # A load came first.
                    return existing.info()
                catalog.apply(Change({name: LoadedTable(entry, None)}))
        return entry.info()

    def _existing_table(
        self, request: pb.CreateTableRequest, settings: Settings
    ) -> TableEntry | None:
        """Return the table that has the request's name, or raise if the request forbids that."""
        name = request.name
        if (existing := self.catalog.entries.get(name)) is None:
            return None
        if not request.exist_ok:
            raise Conflict(
                f"table '{name}' already exists",
                advice="pass exist_ok=True, or drop it",
                table=name,
            )
        if different := describe_differences(existing.settings, settings):
            raise Conflict(f"table '{name}' already exists, but {'; '.join(different)}", table=name)
        return existing

    def drop_table(self, request: pb.DropTableRequest) -> pb.DropTableReply:
        with self.catalog.lock:
            if request.stamp not in (0, self.entry(request.name).table.stamp):
                raise Conflict(
                    f"table '{request.name}' has another stamp than the request's",
                    reason=Reason.TABLE_REPLACED,
                    table=request.name,
                )
            self.catalog.apply(Change({request.name: None}))
        self._remove_unused_files()
        return pb.DropTableReply()

    def drop_model(self, request: pb.DropModelRequest) -> pb.DropModelReply:
        name, catalog = request.name, self.catalog
        with catalog.lock:
            # A saved model can be dropped even if it could not be loaded. For any other name, this
            # raises NotFound.
            if name not in catalog.manifest.models:
                catalog.model(name)
            catalog.apply(Change(models={name: None}))
        self._remove_unused_files()
        return pb.DropModelReply()

    def _remove_unused_files(self) -> None:
        if self.catalog.directory is not None:
            self.catalog.directory.remove_unused_files()

    def get_model(self, request: pb.GetModelRequest) -> pb.ModelInfo:
        return self.catalog.model(request.name).info()

    def get_table(self, request: pb.GetTableRequest) -> pb.TableInfo:
        entry = self.entry(request.name)
        info, saved = entry.info(), self.catalog.manifest.tables.get(entry.name)
        if self.is_shard and saved is not None and saved.contents is None:
            created = entry.table.stamp == creation_stamp(entry.settings, entry.table.stamp)
            info.unwritten = created and not entry.table.changed_at
        return info

    def draft(self) -> Draft:
        draft = Draft(self.catalog, self.releases, self.switches, self._budget)
        self._drafts.append(weakref.ref(draft, self._drafts.remove))
        return draft

    def drafts(self) -> list[Draft]:
        return [draft for each in self._drafts.copy() if (draft := each()) and not draft.ended]

    def list_releases(self, _: pb.ListReleasesRequest) -> pb.Releases:
        return pb.Releases(releases=[vars(each) for each in self.catalog.manifest.releases])

    def rollback(self, request: pb.RollbackRequest, cancellation: Cancellation) -> pb.RollbackReply:
        if self.is_shard:
            raise InvalidRequest(
                "shards roll back together, by the `rollback` step of Load; give hotrows.connect "
                "the addresses of all of them"
            )
        version = self.releases.roll_back(request.release, request.force, cancellation)
        return pb.RollbackReply(version=version)

    def snapshot(self, _: pb.SnapshotRequest, cancellation: Cancellation) -> pb.SnapshotReply:
        if self.maintenance is None:
            raise InvalidRequest(
                "the tables are in memory alone, so there is nowhere to save them; export them, or "
                "start with a data directory"
            )
        return pb.SnapshotReply(version=self.maintenance.snapshots.take(cancellation))

    def get_status(self, _: pb.GetStatusRequest) -> pb.Status:
        free, total = self.engine.memory()
        release = self.releases.current()
        status = pb.Status(
            server_version=hotrows.__version__,
            device=self.engine.device,
            device_name=self.engine.device_name,
            memory_total_bytes=total,
            memory_free_bytes=free,
            version=self.engine.version,
            uptime_seconds=time.monotonic() - self._started,
            max_message_bytes=self.engine.max_message_bytes,
            epoch=self.engine.epoch,
            matmul=self.compute_runner.runs_on(CUBLASLT),
            convolution=self.compute_runner.runs_on(CUDNN),
            models=[model.info() for _, model in sorted(self.catalog.models.items())],
            durability=self.maintenance.storage.durability if self.maintenance else "none",
            snapshot_time=self.catalog.manifest.snapshot_time,
            log_bytes=self.catalog.log_bytes(),
            release=release.name if release else "",
        )
        status.tables.extend(entry.info() for entry in paced(self.entries()))
        return status

    def get_shard(self, _: pb.GetShardRequest) -> pb.Shard:
        return self.switches.describe()

    def name_cluster(self, request: pb.NameClusterRequest) -> pb.Shard:
        self.switches.name_cluster(request.cluster)
        return self.switches.describe()

    def finish_switches(self, request: pb.FinishSwitchesRequest) -> pb.Shard:
        if self.catalog.directory is not None and self.catalog.directory.read_only:
            raise Denied("this server is --read-only, and so cannot finish a switch")
        self.switches.finish(request.tickets)
        self._remove_unused_files()
        return self.switches.describe()

    def drop_switches(self, request: pb.DropSwitchesRequest) -> pb.Shard:
        self.switches.drop(request.ids)
        self._remove_unused_files()
        return self.switches.describe()

    def text_bytes(self) -> int:
        """Return the host memory that the string keys of all live tables take."""
        return sum(entry.table.text_bytes for entry in self.catalog.entries.values())

    def entries(self) -> list[TableEntry]:
        return sorted(self.catalog.entries.values(), key=lambda entry: entry.name)
