"""This module builds tables and models beside the live ones, and switches them in together."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from hotrows import Conflict, InvalidRequest, OutOfMemory
from hotrows._common.formatting import format_bytes
from hotrows._common.settings import Settings
from hotrows._common.shard_rules import WHY_NO_MODELS
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._models import Model
from hotrows_server._native import check_name
from hotrows_server._store.cancellation import Cancellation
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.change import Change, LoadedModel, LoadedTable
from hotrows_server._store.disk.data_files import write_idle_table, write_model
from hotrows_server._store.disk.directory import Lease
from hotrows_server._store.disk.manifest import SavedModel
from hotrows_server._store.entry import TableEntry
from hotrows_server._store.releases import ReleaseManager
from hotrows_server._store.switches import ShardSwitches
from hotrows_server._store.table_builder import Keys, TableBuilder, TableBuilderWithState
from hotrows_server._store.uploads import Upload, UploadBudget


class Draft:
    """A `Draft` holds the tables and models of one load or release until they are switched in.

    It executes the steps of the Load RPC, one at a time. No request can find its contents before
    the commit. The caller must close it.
    """

    def __init__(
        self,
        catalog: Catalog,
        releases: ReleaseManager,
        switches: ShardSwitches,
        budget: UploadBudget,
    ) -> None:
        self._catalog, self._releases, self._budget = catalog, releases, budget
        self._switches, self._identity = switches, catalog.manifest.shard
        self._switch_id = 0  # Only a shard has a switch id.
        self._rollback: str | None = None
        self._force = False  # Whether the rollback is forced.
        self._budget_key = object()  # Not `self`, or the budget would keep the draft alive.
        self._lease = Lease(catalog.directory) if catalog.directory else None
        self._release: str | None = None
        self._builder: TableBuilder | None = None
        self._tables: dict[str, LoadedTable] = {}
        self._upload: Upload | None = None
        self._models: dict[str, LoadedModel] = {}
        self._begun: set[tuple[str, str]] = set()  # Each item is ("table" or "model", name).
        self._unfinished: set[tuple[str, str]] = set()
        self._replaces = self._started = False
        self.ended = False  # An ended draft takes no more steps.
        self.cancellation = Cancellation()  # This stops the step that is running.

    def nbytes(self) -> int:
        builder = self._builder
        entries = [entry for entry, _ in self._tables.copy().values()]
        tables = sum(entry.nbytes() for entry in entries + ([builder.entry] if builder else []))
        models = sum(loaded.model.nbytes for loaded in self._models.copy().values())
        return tables + models + self._onnx_bytes()

    def _onnx_bytes(self) -> int:
        upload, loaded = self._upload, self._models.copy().values()
        return sum(len(each.onnx) for each in loaded) + (upload.size if upload else 0)

    def step(self, request: pb.LoadRequest) -> pb.LoadReply:
        """Execute any step other than `rows`, which goes to `add`."""
        kind = request.WhichOneof("step")
        with self._discarding_on_error():
            if kind == "switch_id":
                self._set_switch_id(request.switch_id)
            elif self._identity is not None and not self._switch_id:
                raise InvalidRequest(
                    f"this is {self._identity}, and shards load together, under one `switch_id`; "
                    "give hotrows.connect the addresses of all of them"
                )
            elif kind == "rollback":
                self._set_rollback(request.rollback, request.force)
            elif kind == "release":
                self._set_release(request.release)
            elif kind == "begin":
                self._begin_table(request.begin)
            elif kind == "begin_model":
                self._begin_model(request.begin_model)
            elif kind == "model_data":
                self._current_upload().add(request.model_data)
            elif kind == "end" and self._upload is not None:
                return pb.LoadReply(model=self._end_model())
            elif kind == "end":
                return pb.LoadReply(table=self._end_table(request.end))
            elif kind == "commit":
                return pb.LoadReply(version=self._commit(request.commit.ticket))
            elif kind == "discard":
                self.discard()
            else:
                raise InvalidRequest("a step is empty, or of a kind that this server does not know")
        return pb.LoadReply()

    def add(self, keys: Keys, rows: NDArray[Any], state: NDArray[Any] | None) -> pb.LoadReply:
        with self._discarding_on_error():
            return pb.LoadReply(repeats=self._current_builder().add(keys, rows, state))

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        if self.ended:
            raise InvalidRequest("this draft has ended; start another")
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Abandon the table or model that is being received. Finished ones stay in the draft."""
        self._builder = self._upload = None
        self._budget.lower(self._budget_key, self._onnx_bytes())

    def _current_builder(self) -> TableBuilder:
        if self._builder is None:
            raise InvalidRequest("no table is being filled: it has not begun, or has failed")
        return self._builder

    def _current_upload(self) -> Upload:
        if self._upload is None:
            raise InvalidRequest("no model is being sent: it has not begun, or has failed")
        return self._upload

    def _set_switch_id(self, switch_id: int) -> None:
        if self._identity is None or self._switch_id:
            raise InvalidRequest("a switch_id is for a shard, and comes once")
        self._switches.open(switch_id)
        self._switch_id = switch_id

    def _set_rollback(self, name: str, force: bool) -> None:
        if self._identity is None or self._started:
            raise InvalidRequest("a rollback is a step for a shard, in a draft of its own")
        self._releases.check_rollback(name, force=force)
        self._rollback, self._force, self._started = name, force, True

    def _set_release(self, name: str) -> None:
        if self._started:
            raise InvalidRequest("a release must be named first, and once")
        # If the name is rejected, the draft stays ended. Otherwise, tables sent later would be
        # committed as a plain load.
        self.ended = self._started = True
        self._releases.check_new(name)
        self._release, self.ended = name, False

    def _check_name(self, kind: str, name: str) -> None:
        catalog = self._catalog
        if kind == "table":
            catalog.check_table_count(name, *self._tables)
        else:
            catalog.check_model_count(name, *self._models)
        existing = catalog.entries if kind == "table" else catalog.manifest.models
        if name in existing and not self._replaces:
            raise Conflict(
                f"{kind} '{name}' already exists",
                advice="pass replace=True, or drop it",
                table=name if kind == "table" else None,
            )

    def _start(self, kind: str, name: str, replace: bool) -> None:
        self._started = True
        check_name(name, kind)
        if self._rollback is not None:
            raise InvalidRequest("a rollback needs a draft of its own")
        if self._release is None and self._begun - {(kind, name)}:
            raise InvalidRequest(
                "to switch several tables or models in together, name a release first"
            )
        (self._tables if kind == "table" else self._models).pop(name, None)
        self.discard()
        self._begun.add((kind, name))
        self._unfinished.add((kind, name))
        self._replaces = replace or self._release is not None
        self._check_name(kind, name)

    def _begin_table(self, begin: pb.LoadRequest.Begin) -> None:
        self._start("table", name := begin.table, begin.replace)
        settings = Settings.from_proto(begin.settings)
        if live := self._catalog.entries.get(name):
            kept = [field for field in ("init", "optimizer") if not begin.settings.HasField(field)]
            changed = dataclasses.replace(settings, **{k: getattr(live.settings, k) for k in kept})
            settings = Settings.checked(**vars(changed))
        if begin.size < 0 or begin.steps >= 2**63:
            raise InvalidRequest("a table's size and steps must be from 0 to 2^63 - 1")
        engine = self._catalog.engine
        try:
            entry = TableEntry.make(engine, name, settings, self.cancellation)
            entry.table.stamp = self._switch_id
            kind = TableBuilderWithState if begin.state else TableBuilder
            self._builder = kind(engine, entry, begin.size, begin.steps, self.cancellation)
        except OutOfMemory as error:
            entry = None  # Otherwise the traceback would keep the table's memory allocated.
            raise self._explain_out_of_memory(error) from None

    def _explain_out_of_memory(self, error: OutOfMemory) -> OutOfMemory:
        live = sum(entry.nbytes() for entry in self._catalog.entries.values())
        return error._with(
            f"{error._problem}. It must fit beside the live tables ({format_bytes(live)}) and the "
            f"rest of this draft ({format_bytes(self.nbytes())}) until it is switched in"
        )

    def _end_table(self, end: pb.LoadRequest.End) -> pb.TableInfo:
        builder, file = self._current_builder(), None
        builder.finish(None if self._identity is None else end.rows)
        entry = builder.entry
        if self._lease is not None:
            file = write_idle_table(self._lease, self._catalog.engine, entry, self.cancellation)
        self._tables[entry.name], self._builder = LoadedTable(entry, file), None
        self._unfinished.remove(("table", entry.name))
        return entry.info()

    def _begin_model(self, begin: pb.LoadRequest.BeginModel) -> None:
        if self._identity is not None:
            raise InvalidRequest(WHY_NO_MODELS)
        self._start("model", begin.model, begin.replace)
        upload = Upload(begin)
        self._budget.claim(self._budget_key, self._onnx_bytes() + upload.size)
        self._upload = upload

    def _end_model(self) -> pb.ModelInfo:
        upload = self._current_upload()
        name, onnx = upload.name, upload.finish()
        model = Model(name, onnx, upload.dtype, self._catalog.compute_runner)
        contents = onnx if self._lease is None else write_model(self._lease, name, onnx)
        self._models[name] = LoadedModel(model, onnx, SavedModel(upload.dtype, contents))
        self._upload = None
        self._unfinished.remove(("model", name))
        return model.info()

    def _commit(self, ticket: bytes) -> int:
        self.ended = True
        if self._unfinished:
            kind, name = min(self._unfinished)
            raise InvalidRequest(
                f"{kind} '{name}' was not loaded whole, so nothing was switched in"
            )
        if not self._begun and self._rollback is None:
            raise InvalidRequest(
                "the draft has no tables or models, so there is nothing to switch in"
            )
        if self._identity is None:
            return self._switch(None)
        if self._identity.index == 0:
            with self._switches.deciding(self._switch_id, ticket):
                return self._switch(ticket)
        self._switches.stage(
            self._switch_id,
            self._release,
            self._rollback,
            self._tables,
            self.cancellation,
            force=self._force,
        )
        return 0

    def _switch(self, ticket: bytes | None) -> int:
        if self._rollback is not None:
            return self._releases.roll_back(self._rollback, self._force, self.cancellation, ticket)
        load = Change(self._tables, self._models, new_version=True, ticket=ticket)
        if self._release is not None:
            return self._releases.publish(self._release, load, self.cancellation)
        with self.cancellation.holding(self._catalog.lock):
            self._check_name(*min(self._begun))
            return self._catalog.apply(load)

    def close(self) -> None:
        self.ended, self._tables, self._models = True, {}, {}
        self.discard()
        self._switches.close(self._switch_id)
        if self._lease is not None:
            self._lease.close()
