"""These tests check how much staging memory a large request takes, since a GPU has to pin it."""

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import Features, Lookup, Pool
from hotrows._common.arrays import to_host
from hotrows._common.planning.plan import plan_reads
from hotrows._wire.requests import encode_ops
from hotrows.v1 import hotrows_pb2 as pb
from support import make, metric, on_lane, until

MIB = 1 << 20


@pytest.fixture
def fresh(device):
    """A server that has no idle staging memory yet, and a client of it that has a lane."""
    with LocalServer("--device", device) as server, hotrows.connect(server.address) as db:
        yield server, on_lane(db)


# At 2 MiB, the length of a message takes one more byte, so the padding can change that length.
@pytest.mark.parametrize("count", [1 << 17, *range((1 << 18) - 8, (1 << 18) + 1)])
def test_the_ids_of_every_large_pool_in_a_request_are_aligned(count):
    ids = np.arange(1, count + 1)
    for name in ("T" * length for length in range(1, 9)):
        ops = [Pool(name, [[0]]), Pool(name, ids[None]), Pool(name, -ids, lengths=[1, count - 1])]
        message = b"".join(encode_ops(plan_reads(ops, to_host))[0])
        parsed = pb.ReadRequest.FromString(message).ops
        for op, sent in zip(parsed[1:], (ids, -ids), strict=True):
            assert (op.pool.table, op.pool.ids.data) == (name, sent.tobytes())
            assert message.index(sent[:4].tobytes()) % 8 == 0


def test_large_pools_and_features_need_no_second_block_for_their_ids(fresh):
    server, db = fresh
    ids = np.ones((2, 1_000_000), np.int64)  # These nearly fill a block of 16 MiB.
    lengths = [[ids.shape[1]]] * 2
    for name in ("T" * length for length in range(1, 9)):
        make(db, name=name)
        _, pooled = db.read([Lookup(name, [0], padding_id=1), Pool(name, ids, mode="max")])
        (features,) = db.read([Features([name, name], ids.ravel(), lengths, mode="max")])
        assert pooled.rows.tolist() == features.rows[0].tolist() == [[3, 4]] * 2
    assert 16 * MIB <= metric(server, "hotrows_staging_bytes") < 24 * MIB


def test_the_block_of_the_largest_message_is_kept_for_the_next_one(fresh):
    server, db = fresh
    table = make(db)
    assert table.pool(np.ones((1, 17_000_000), np.int64), mode="max").rows.tolist() == [[3, 4]]
    # The server gives a block back soon after its reply, so the small calls leave time for that.
    for _ in range(200):
        assert table[1].tolist() == [3, 4]
    until(lambda: metric(server, "hotrows_queue_bytes") == 0)
    assert 256 * MIB < metric(server, "hotrows_staging_bytes") <= 320 * MIB
