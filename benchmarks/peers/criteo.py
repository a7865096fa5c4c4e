"""This benchmark times one read of 128 samples from each of Criteo's 26 tables.

Lookups are compared with as many ids from one table, and pools are compared with the fastest of
the Valkey contenders of `one_table`. Their clients remove repeated ids, and pool with NumPy.

The read has 26 ops, and the client's Python validates, encodes and unpacks each of them. The
`calls` benchmark measures the cost of an op.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hotrows
from benchmarks.measure import Figure, criteo_shapes, micros
from benchmarks.peers.clients import Contender, Fetch, blocking_client, sdk
from benchmarks.peers.config import Config, at_least
from benchmarks.peers.rows import DIM, Ids, Rows, fill, truth
from benchmarks.peers.timing import Timings, interleave, timed
from examples.local_server import LocalServer
from hotrows import Lookup, Pool

SAMPLES, BATCHES = 128, 32
Batch = list[Ids]  # One array for each table, with a bag for each sample.


class _Tables:
    """`_Tables` holds the sizes of Criteo's tables and the batches of ids to read from them.

    For Valkey and for `truth`, the rows of all the tables are numbered consecutively.
    """

    def __init__(self, sizes: list[int], bags: list[int]) -> None:
        rng = np.random.default_rng(0)
        self.sizes, self.names = sizes, [f"c{number}" for number in range(len(sizes))]
        self.first_keys = np.cumsum([0, *sizes[:-1]]).tolist()
        self.multi_hot = [
            [rng.integers(size, size=(SAMPLES, bag)) for size, bag in zip(sizes, bags, strict=True)]
            for _ in range(BATCHES)
        ]
        self.one_hot = [[ids[:, 0].copy() for ids in batch] for batch in self.multi_hot]
        self.read = [np.unique(each) for each in zip(*self.multi_hot, strict=True)]

    def keys(self, batch: Batch) -> list[Ids]:
        return [ids + first for ids, first in zip(batch, self.first_keys, strict=True)]

    def looked_up(self, batch: Batch) -> list[Rows]:
        return [truth(keys) for keys in self.keys(batch)]

    def pooled(self, batch: Batch) -> list[Rows]:
        return [rows.sum(1) for rows in self.looked_up(batch)]

    def pool_from_valkey(self, fetch: Fetch, batch: Batch) -> list[Rows]:
        keys = self.keys(batch)
        distinct, positions = np.unique(np.concatenate(keys, axis=None), return_inverse=True)
        rows = fetch(distinct)
        parts = np.split(positions, np.cumsum([ids.size for ids in batch])[:-1])
        return [rows.take(part.reshape(SAMPLES, -1), 0).sum(1) for part in parts]


def _checked(
    call: Callable[[Any], Any], inputs: list[Any], right: Callable[[Any], Any], seconds: float
) -> Timings:
    call(inputs[-1])
    result, given, rows = timed(call, inputs, seconds)
    assert np.array_equal(rows, right(given))
    return result


def _ways(db: hotrows.Client, tables: _Tables, seconds: float) -> list[Callable[[], Timings]]:
    def read(op: type[Lookup | Pool], batch: Batch) -> list[Rows]:
        ops = [op(name, ids) for name, ids in zip(tables.names, batch, strict=True)]
        return [result.rows for result in db.read(ops)]

    largest = int(np.argmax(tables.sizes))
    count = SAMPLES * len(tables.sizes)
    sets = list(np.random.default_rng(1).choice(tables.read[largest], (BATCHES, count)))
    one, first = db.table(tables.names[largest]), tables.first_keys[largest]
    return [
        functools.partial(_checked, call, inputs, right, seconds)
        for call, inputs, right in (
            (functools.partial(read, Lookup), tables.one_hot, tables.looked_up),
            (one.__getitem__, sets, lambda ids: truth(ids + first)),
            (functools.partial(read, Pool), tables.multi_hot, tables.pooled),
        )
    ]


def _pools_from_valkey(valkey: Contender, tables: _Tables, seconds: float) -> Timings:
    with blocking_client(valkey) as fetch:
        call = functools.partial(tables.pool_from_valkey, fetch)
        return _checked(call, tables.multi_hot, tables.pooled, seconds)


def figures(config: Config) -> Iterator[Figure]:
    if not (shapes := criteo_shapes()):
        return
    sizes = [min(size, 2 * config.rows) for size, _ in shapes]  # A small --rows shrinks them.
    tables = _Tables(sizes, [bag for _, bag in shapes])
    config.fill_valkeys(np.concatenate(tables.keys(tables.read)))
    with (
        LocalServer("--device", config.device) as server,
        sdk(server.address, True) as by_lane,
        sdk(server.address, False) as by_grpc,
    ):
        for name, size, ids, first in zip(
            tables.names, sizes, tables.read, tables.first_keys, strict=True
        ):
            fill(by_grpc.create_table(name, dim=DIM, num_rows=size), ids, first)
        ways = {
            f"{work} {way}": time
            for way, db in (("lane", by_lane), ("gRPC", by_grpc))
            for work, time in zip(
                ("many", "one", "pooled"), _ways(db, tables, config.turn), strict=True
            )
        }
        for each in config.valkeys:
            ways[each.name] = functools.partial(_pools_from_valkey, each, tables, config.turn)
        p50 = {name: each.p50 for name, each in interleave(ways, config.rounds).items()}
    for way in ("lane", "gRPC"):
        many, one = p50[f"many {way}"], p50[f"one {way}"]
        yield Figure(
            f"Criteo's 26 tables, batch {SAMPLES}, by {way}",
            micros(many),
            f"one table {micros(one)}",
            f"{many / one:.2f}x the time",
            "2x",
            many <= 2 * one,
        )
    for way in ("lane", "gRPC"):
        ours, peer = p50[f"pooled {way}"], min(p50[each.name] for each in config.valkeys)
        work = f"with its multi-hot sizes, pooled, by {way}"
        figure = at_least(work, micros(ours), f"Valkey {micros(peer)}", peer / ours, 40)
        yield figure if way == "lane" else figure._replace(target="", met=True)
