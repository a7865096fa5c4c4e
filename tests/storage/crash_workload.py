"""This module runs clients that change a server in every way, and records requests and replies."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
from storage_support import KINDS, keys_for, last_log, random_op

import hotrows
from hotrows import Lookup, Normal, Pool
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES
from support import same_bits

WRITERS = 3
CHANGES = ("create", "drop", "load", "publish", "rollback")
_MOST_CALLS = 20_000
_SERVER_GONE = hotrows.Unavailable, hotrows.OutcomeUnknown, hotrows.Denied


@dataclass
class Write:
    """A `Write` is a write that was sent."""

    id: str
    ops: list
    version: int | None = None  # This is None until the write is acknowledged.

    def apply(self, db):
        return db.write(self.ops, write_id=self.id)


@dataclass
class Change:
    """A `Change` is a request that changes the server and is not a write."""

    kind: str
    name: str  # The name of a table or a release.
    after: int  # A version that was read before it was sent.
    seed: int
    acknowledged: bool = False
    version: int | None = None  # Only a release and a rollback report their version.

    def _load(self, target, name, **options):
        rng = np.random.default_rng(self.seed)
        numbers = np.arange(40) if name == "dense" else rng.permutation(40)[: rng.integers(1, 40)]
        rows = rng.standard_normal((len(numbers), KINDS[name]["dim"]), np.float32)
        keys = None if name == "dense" else keys_for(name, numbers)
        # The seed in its settings tells which load a table came from.
        settings = KINDS[name] | {"init": Normal(0.1, seed=self.seed)}
        target.load(name, rows, keys=keys, **settings, **options)

    def apply(self, db):
        match self.kind:
            case "create":
                db.create_table(self.name, **KINDS[self.name])
            case "drop":
                db.drop_table(self.name)
            case "load":
                self._load(db, self.name, replace=True)
            case "publish":
                with db.publish(self.name) as draft:
                    for name in np.random.default_rng(self.seed).permutation(list(KINDS))[:2]:
                        self._load(draft, str(name))
                return draft.version
            case "rollback":
                return db.rollback(self.name, force=True)
        return None

    def shows_in(self, db):
        """Return whether it applied, given that no other change came after it."""
        if self.kind in ("publish", "rollback"):
            wanted = self.name, self.kind == "rollback"
            return wanted in [(each.name, each.rolled_back) for each in db.releases()]
        if self.name not in db.tables():
            return self.kind == "drop"
        if self.kind == "load":
            return db.table(self.name).info().init == Normal(0.1, seed=self.seed)
        return self.kind == "create"


class Workload:
    """A `Workload` drives one run of a server, from its start until it is killed."""

    def __init__(self, seed, device, *, changes, snapshots):
        self._seed = seed
        # A bag of this many ids runs in several slices, during which writes overtake each other.
        self._long_bag = np.full((1, 1_200_000 if device == "cpu" else 8_000_000), 3, np.int32)
        self._clients = [self._write] * WRITERS + [self._read_for_long]
        self._clients += [self._change] * changes + [self._snapshot] * snapshots
        self.writes, self.changes = [], []
        self.saved = 0  # The version of the last snapshot that was acknowledged.
        self.favoured = None  # The kind of change that the kill is waiting for.
        self._log_was_cut = False

    def cut_log(self, disk, rng):
        """Truncate the active log under the server, and return its path if it had any writes."""
        self._log_was_cut = True
        with disk.between_calls():
            log = disk.path / last_log(disk.path)
            if (size := log.stat().st_size) <= FILE_HEADER_BYTES:
                return None
            disk.truncate(log.name, rng.choice([0, rng.randrange(size), size - 1]))
        return log

    def start(self, db, threads):
        return [threads.submit(self._repeat, each, db, i) for i, each in enumerate(self._clients)]

    def _repeat(self, step, db, number):
        rng = np.random.default_rng([*self._seed, number])
        with contextlib.suppress(*_SERVER_GONE):
            for _ in range(_MOST_CALLS):
                step(db, rng)

    def _write(self, db, rng):
        names = rng.permutation(list(KINDS))[: rng.integers(1, 4)]
        write = Write(rng.bytes(8).hex(), [random_op(rng, str(name)) for name in names])
        self.writes.append(write)
        with contextlib.suppress(hotrows.NotFound):  # It is sent again after the restart.
            write.version = self._outlasting_a_cut(lambda: write.apply(db))

    def _read_for_long(self, db, rng):
        time.sleep(rng.uniform(0, 0.1))
        with contextlib.suppress(hotrows.NotFound):
            if rng.random() < 0.5:
                ops = Pool("dense", self._long_bag, mode="max"), Lookup("dense", [3])
                pooled, row = db.read(ops)
                assert same_bits(pooled.rows, row.rows), "a long read saw several versions"
            else:
                queries = Lookup("keyed", np.full(5000, 3))
                hits = db.table("keyed").search(queries, k=1)
                assert (hits.scores == hits.scores[0]).all(), "a search saw several versions"

    def _outlasting_a_cut(self, send):
        while True:
            try:
                return send()
            except hotrows.StorageError:
                if not self._log_was_cut:
                    raise
                time.sleep(0.01)

    def _snapshot(self, db, rng):
        time.sleep(rng.uniform(0, 0.08))
        self.saved = db.snapshot()

    def _change(self, db, rng):
        status, releases = db._status(), db.releases()
        present = [table.name for table in status.tables]
        absent = [name for name in KINDS if name not in present]
        kind = self.favoured if self.favoured and rng.random() < 0.7 else str(rng.choice(CHANGES))
        if kind == "rollback" and (not releases or releases[0].rolled_back):
            kind = "publish"
        if kind in ("create", "drop"):
            kind = "create" if absent else "drop"
        seed = int(rng.integers(1 << 60))
        names = {
            "create": absent,
            "drop": present,
            "load": list(KINDS),
            "publish": [f"release-{seed}"],
            "rollback": [each.name for each in releases[:1]],
        }
        change = Change(kind, str(rng.choice(names[kind])), status.version, seed)
        self.changes.append(change)
        change.version = change.apply(db)
        change.acknowledged = True
