"""These tests check that requests share launches, and get the same bits as when run separately."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hotrows
import hotrows_server
from hotrows import Adagrad, Normal, Pool, Put, Update
from hotrows._common.arrays import to_host
from hotrows._common.planning.plan import plan_reads, plan_writes
from hotrows._wire.lane_frames import Method
from hotrows._wire.requests import encode_ops
from hotrows.v1 import hotrows_pb2 as pb
from hotrows_server._native import Exchange, Scheduler
from support import engine_of, make, metric, need_gpu, same_bits, until


def batches(engine, writes):
    """Return how many batches have run, and how many requests they held."""
    _, counts, requests = engine.stats(writes)["batch_requests"]
    return sum(counts), requests


def test_concurrent_clients_share_batches(server, remote):
    table = make(remote, np.arange(64).reshape(32, 2))

    def totals():
        return np.array(
            [
                metric(server, f"hotrows_batch_requests_{part}", kind="read")
                for part in ("count", "sum")
            ]
        )

    def client(key):
        for _ in range(100):
            assert table[key].tolist() == [2 * key, 2 * key + 1]

    before = totals()
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(client, range(32)))
    launches, requests = totals() - before
    assert requests == 3200
    assert launches < requests


def read_together(engine, ops):
    """Submit a request for each op at once, as the server does with those that arrive together."""
    scheduler, exchanges = Scheduler(engine), []
    for op in ops:
        message = b"".join(encode_ops(plan_reads([op], to_host))[0])
        exchanges.append(Exchange(scheduler, Method.READ, message, 60, 0))
        exchanges[-1].validate()
    scheduler.submit(exchanges, 0)
    until(lambda: all(each.done for each in exchanges))
    replies = [pb.ReadReply.FromString(each.reply(1 << 20)) for each in exchanges]
    return [np.frombuffer(reply.results[0].rows.data, "f4") for reply in replies]


def test_reads_of_different_tables_share_one_launch(local, device):
    tables = [make(local, np.full((4, dim), dim), f"t{dim}") for dim in (1, 6, 64)]
    ops = [hotrows.Lookup(table.name, [i % 4]) for i in range(8) for table in tables]
    ops += [Pool(table.name, [[0, 1]], mode="mean") for table in tables]
    engine = engine_of(local)
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            rows = read_together(engine, ops)
        kernels = [event.name for event in profile.events() if "hotrows" in event.name]
        assert sorted("Pool" in name for name in kernels) == [False, True], kernels
    else:
        rows = read_together(engine, ops)
    assert batches(engine, False) == (1, 27)
    assert [row.tolist() for row in rows] == [[dim] * dim for dim in (1, 6, 64)] * 9


def make_tables(db):
    shapes = [("float32", 16), ("float16", 7), ("bfloat16", 40)]
    tables = [
        db.create_table(
            dtype,
            dim=dim,
            num_rows=50,
            dtype=dtype,
            init=Normal(1),
            optimizer=Adagrad(0.1, lr_decay=0.1),
        )
        for dtype, dim in shapes
    ]
    # A table's first update allocates its optimizer state, and so does not count as small.
    db.write([Update(dtype, [0], np.ones((1, dim))) for dtype, dim in shapes])
    return tables


def draw_writes(tables, count):
    rng = np.random.default_rng(0)
    writes = []
    for _ in range(count):
        writes.append([])
        for table in tables:
            ids = rng.zipf(1.2, (rng.integers(1, 300), 7)) % 50
            values = rng.normal(size=(len(ids), table.info().dim))
            options = [
                [Put(table.name, ids[:, 0], values)],
                [Update(table.name, ids[:, 0], values)],
                [Pool(table.name, ids, mode="mean", padding_id=2).backward(values)] * 2,
                [],
            ]
            writes[-1] += options[rng.integers(4)]
    return writes


def alone(device, count):
    with hotrows_server.open(device=device) as db:
        tables = make_tables(db)
        for ops in draw_writes(tables, count):
            db.write(ops)
        return [table.to_numpy()[1] for table in tables]


def test_waiting_writes_keep_their_order_whenever_a_barrier_ends(local):
    table, engine = make(local), engine_of(local)
    message = b"".join(encode_ops(plan_writes([Put(table.name, [0], [[1, 1]])], to_host))[0])
    scheduler = Scheduler(engine)

    def submit_each(exchanges):
        # Each arrival makes the Executor pass over its queue, so the barrier may end during a pass.
        for exchange in exchanges:
            scheduler.submit([exchange], 0)

    for _ in range(100):
        exchanges = [Exchange(scheduler, Method.WRITE, message, 60, 0) for _ in range(1000)]
        for exchange in exchanges:
            exchange.validate()
        engine.begin_write_barrier(60)
        scheduler.submit(exchanges[:500], 0)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(submit_each, exchanges[500:])
            engine.end_write_barrier()
        until(lambda waiting=exchanges: all(each.done for each in waiting))
        versions = [pb.WriteReply.FromString(each.reply(1 << 20)).version for each in exchanges]
        assert versions == list(range(versions[0], versions[0] + len(versions)))


def test_writes_in_one_batch_give_the_same_bits_as_apart(local, device):
    tables, engine = make_tables(local), engine_of(local)
    writes = draw_writes(tables, 60)
    engine.begin_write_barrier(60)
    with ThreadPoolExecutor(len(writes)) as threads:
        futures = [threads.submit(local.write, ops) for ops in writes]
        until(lambda: engine.queued == len(writes))
        tables[0].lookup([0])  # The Executor takes this up after it has queued all the writes.
        engine.end_write_barrier()
        versions = [future.result() for future in futures]
    assert batches(engine, True) == (2, 1 + len(writes))
    assert sorted(versions) == list(range(2, len(writes) + 2))

    with hotrows_server.open(device=device) as db:
        copies = make_tables(db)
        for index in np.argsort(versions):
            db.write(writes[index])
        for table, copy in zip(tables, copies, strict=True):
            assert same_bits(table.to_numpy()[1], copy.to_numpy()[1])


def test_both_backends_give_the_same_bits():
    need_gpu()
    for on_cpu, on_gpu in zip(alone("cpu", 40), alone("cuda", 40), strict=True):
        assert same_bits(on_cpu, on_gpu)


def test_reads_pass_held_writes_and_expired_writes_are_dropped(local):
    table, engine = make(local), engine_of(local)
    engine.begin_write_barrier(60)
    with pytest.raises(hotrows.Timeout, match="did not run"):
        table.put([0], [[0, 0]], timeout=0.05)
    assert table[0].tolist() == [1, 2]
    engine.end_write_barrier()
    assert table.put([1], [[0, 0]]) == 2
    assert table[0].tolist() == [1, 2]
