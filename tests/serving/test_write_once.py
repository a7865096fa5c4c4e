"""These tests check promise 3: a write applies once, however often it is sent."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import hotrows
import hotrows_server
from examples.local_server import LocalServer
from hotrows import SGD, Conflict, Delete, InvalidRequest, Lookup, OutcomeUnknown, Pool, Put, Update
from hotrows._wire.protocol import new_write_id
from hotrows.v1 import hotrows_pb2 as pb
from hotrows.v1.hotrows_pb2_grpc import HotrowsStub
from hotrows_server._native import MAX_WRITE_IDS
from proxy import LossyProxy
from support import connect, engine_of, make, metric, until

STEP = [Update("T", [0], [[1, 1]])]


def fresh_id():
    return f"test-{time.monotonic_ns()}"


@pytest.mark.parametrize(
    "fates", [["reply"], ["request"], ["reply", "request", "reply"], ["silence"]], ids="-".join
)
def test_a_write_whose_reply_is_lost_applies_once(server, remote, kind, fates):
    table = make(remote, optimizer=SGD(lr=0.5))
    start, repeats = remote.write([]), metric(server, "hotrows_repeated_writes_total")
    with LossyProxy(server.address) as proxy:
        proxy.fates = fates.copy()
        db = connect(kind, proxy.address, timeout=4)
        assert db.write(STEP) == start + 1
        assert table[0].tolist() == [0.5, 1.5]
        assert len(proxy.writes) == len(fates) + 1
        assert len({write.write_id for write in proxy.writes}) == 1
        assert db.write(STEP) == start + 2
        db.close()
    repeated = metric(server, "hotrows_repeated_writes_total") - repeats
    assert repeated == len(fates) - fates.count("request")


def test_a_write_that_is_never_answered_can_be_retried_later(server, remote, kind):
    table = make(remote, optimizer=SGD(lr=0.5))
    with LossyProxy(server.address) as proxy:
        proxy.fates = ["reply"] * 1000
        db = connect(kind, proxy.address, timeout=30)
        with pytest.raises(OutcomeUnknown, match="may have applied") as caught:
            db.write(STEP, timeout=1)
        write_id = proxy.writes[0].write_id
        assert f"write_id={write_id!r}" in str(caught.value) and caught.value.write_id == write_id
        proxy.fates = []
        assert db.write(STEP, write_id=write_id) == table.lookup([]).version
        assert proxy.writes[-1].retry.age > 0.5
        db.close()
    assert table[0].tolist() == [0.5, 1.5]


def test_silence_is_not_taken_for_a_server_that_is_down(server, remote, kind):
    make(remote)
    with LossyProxy(server.address) as proxy:
        db = connect(kind, proxy.address)
        db.write(STEP)
        proxy.fates = ["silence"]
        with pytest.raises(OutcomeUnknown, match=r"may have applied \(time ran out\)"):
            db.write(STEP, timeout=1)
        db.close()


def test_a_retry_is_answered_though_its_table_has_gone(server, remote):
    make(remote)
    with LossyProxy(server.address) as proxy, hotrows.connect(proxy.address) as db:
        proxy.fates, proxy.then = ["reply"], lambda: remote.drop_table("T")
        assert db.write(STEP) == remote.write([]) - 1


@pytest.mark.parametrize("fate", ["reply", "request"])
def test_after_a_restart_the_outcome_is_unknown(server, remote, kind, fate):
    make(remote)
    with LocalServer("--device", "cpu") as restarted, LossyProxy(server.address) as proxy:
        table = make(hotrows.connect(restarted.address))
        proxy.fates, proxy.then = [fate], lambda: proxy.aim(restarted.address)
        db = connect(kind, proxy.address)
        for _ in range(2):  # The caller's own retry is as safe as the SDK's.
            with pytest.raises(OutcomeUnknown, match="restarted.*not applied again"):
                db.write(STEP, write_id=f"{kind} {fate}")
        db.close()
        assert table[0].tolist() == [1, 2]


@pytest.mark.parametrize(("fate", "row"), [("reply", [0.5, 1.5]), ("request", [1, 2])])
def test_once_ids_are_forgotten_the_outcome_is_unknown(fate, row):
    with (
        LocalServer("--device", "cpu", "--write-id-seconds", "0.1") as server,
        LossyProxy(server.address) as proxy,
        hotrows.connect(proxy.address) as db,
    ):
        table = make(hotrows.connect(server.address), optimizer=SGD(lr=0.5))
        proxy.fates, proxy.then = [fate], lambda: time.sleep(0.5)
        write_id = None
        for _ in range(2):  # The second call retries the write as the manual advises.
            with pytest.raises(OutcomeUnknown, match="remembered for 0.1 seconds") as caught:
                db.write(STEP, write_id=write_id)
            write_id = caught.value.write_id
        assert table[0].tolist() == row


def test_a_write_with_a_callers_own_id_applies_once(db):
    table, name = make(db, optimizer=SGD(lr=0.5)), fresh_id()
    with pytest.raises(InvalidRequest):  # A rejected write does not use up its id.
        db.write([Update("T", [9], [[1, 1]])], write_id=name)
    version = db.write(STEP, write_id=name)
    assert db.write(STEP, write_id=fresh_id()) == version + 1
    assert db.write(STEP, write_id=name) == version
    for other in (Put("T", [0], [[9, 9]]), Update("T", [1], [[1, 1]])):
        with pytest.raises(Conflict, match="write_id belongs to an earlier write"):
            db.write([other], write_id=name)
    assert (table[0].tolist(), table.info().steps) == ([0, 1], 2)


def test_a_named_write_is_repeated_only_by_the_same_ops_order_and_values(db):
    table, name = make(db), fresh_id()
    make(db, name="U")

    def ops(ids=(0, 1), rows=((100, 1), (2, 3)), lr=None, lengths=(1, 1), weights=(1, 1), **pool):
        bags = Pool("U", [0, 1], lengths=lengths, weights=weights, **pool)
        return [Put("T", ids, rows), bags.backward(np.ones((2, 2)), lr=lr)]

    version = db.write(ops(), write_id=name)
    for other in (
        ops(rows=((200, 1), (2, 3))),
        ops(ids=(1, 0)),
        ops()[::-1],
        ops(lr=0.5),
        ops(lengths=(2, 0)),
        ops(weights=(1, 2)),
        ops(padding_id=1),
        ops(missing="skip"),
    ):
        with pytest.raises(Conflict, match=f"at version {version}, with other ops") as caught:
            db.write(other, write_id=name)
        assert (caught.value.reason, caught.value.version) == ("WRITE_ID_REUSED", version)
    same = ops(ids=np.int32([0, 1]), rows=np.float16([[100, 1], [2, 3]]))
    assert db.write(same, write_id=name) == version == db.read([Lookup("T", [])])[0].version
    assert table[0].tolist() == [100, 1]


def test_names_with_equal_hashes_make_different_writes(local):
    for name in ("user49688", "r0VQkTEx"):
        local.create_table(name, dim=1)
    local.write([Put("user49688", [0], [[1]])], write_id="named")
    with pytest.raises(Conflict):
        local.write([Put("r0VQkTEx", [0], [[1]])], write_id="named")


def test_no_id_or_value_hides_the_next_from_the_comparison(local):
    # XXH3 ignores the 8 bytes that follow these, which are the start of its secret.
    hiding = np.array([-4734510112055689544, 100, 3, 4])
    local.create_table("T", dim=8)

    def writes(words):
        return Delete("T", words), Put("T", [1], [words.view(np.float32)])

    for first, second in zip(writes(hiding), writes(hiding * [1, 2, 1, 1]), strict=True):
        local.write([first], write_id=(name := fresh_id()))
        with pytest.raises(Conflict):
            local.write([second], write_id=name)


def test_ids_from_fibonacci_hashing_make_different_writes(local):
    local.create_table("T", dim=1)
    golden = np.uint64(0x9E3779B97F4A7C15)
    local.write([Delete("T", np.uint64([5, 7]) * golden)], write_id="named")
    with pytest.raises(Conflict):
        local.write([Delete("T", np.uint64([8, 4]) * golden)], write_id="named")


def test_every_value_of_a_large_named_write_counts(local):
    local.create_table("T", dim=64)
    ids, rows = np.arange(1000), np.ones((1000, 64), np.float16)
    version = local.write([Put("T", ids, rows)], write_id="large")
    assert local.write([Put("T", ids, rows.astype(np.float32))], write_id="large") == version
    for at in np.random.default_rng(0).integers(rows.size, size=30):
        changed = rows.copy()
        changed.flat[at] = 2
        with pytest.raises(Conflict):
            local.write([Put("T", ids, changed)], write_id="large")


def test_a_named_write_is_not_acknowledged_for_a_table_that_never_had_it(db):
    for remake in (
        lambda: (db.drop_table("T"), db.create_table("T", dim=2, num_rows=4)),
        lambda: db.load("T", np.zeros((4, 2)), replace=True),
    ):
        table, name = db.create_table("T", dim=2, num_rows=4, exist_ok=True), fresh_id()
        version = db.write([Put("T", [0], [[5, 5]])], write_id=name)
        remake()
        with pytest.raises(Conflict, match="has since been replaced or made again") as caught:
            db.write([Put("T", [0], [[5, 5]])], write_id=name)
        assert (caught.value.version, caught.value.table, caught.value.op) == (version, "T", 0)
        assert table[0].tolist() == [0, 0]


@pytest.mark.parametrize("fate", ["request", "reply"])
def test_a_resend_is_not_acknowledged_for_a_table_that_never_had_it(server, remote, kind, fate):
    make(remote)
    version = remote.write(STEP, write_id=(name := fresh_id()))
    remote.drop_table("T")
    table = make(remote)
    with LossyProxy(server.address) as proxy:
        proxy.fates = [fate]
        db = connect(kind, proxy.address)
        with pytest.raises(OutcomeUnknown, match="has since been replaced or made again") as caught:
            db.write(STEP, write_id=name)
        db.close()
        assert len(proxy.writes) == 2
    assert (caught.value.version, caught.value.write_id) == (version, name)
    assert table[0].tolist() == [1, 2]


@pytest.mark.parametrize("settled_later", [False, True])
def test_only_a_call_that_changed_nothing_gets_a_conflict(server, remote, kind, settled_later):
    table, name = make(remote, optimizer=SGD(lr=0.5)), fresh_id()
    make(remote, name="U")
    ops, version = [*STEP, Put("U", [0], [[5, 5]])], remote.write([]) + 1

    def replace():
        remote.load("U", np.zeros((4, 2)), replace=True)

    def fields(kind_of_error, **options):
        with pytest.raises(kind_of_error) as caught:
            db.write(ops, write_id=name, **options)
        return caught.value.reason, caught.value.table, caught.value.op, caught.value.version

    with LossyProxy(server.address) as proxy:
        db = connect(kind, proxy.address)
        if settled_later:
            proxy.fates = ["reply"] * 1000
            assert fields(OutcomeUnknown, timeout=1)[0] == "WRITE_UNANSWERED"
            proxy.fates = []
            replace()
        else:
            proxy.fates, proxy.then = ["reply"], replace
            assert fields(OutcomeUnknown) == ("WRITE_ID_REUSED", "U", 1, version)
        assert fields(Conflict) == ("WRITE_ID_REUSED", "U", 1, version)
        db.close()
    assert table[0].tolist() == [0.5, 1.5]


def test_a_restart_keeps_what_named_ids_are_compared_by(tmp_path):
    put = [Put("T", [0], [[5, 5]])]
    with hotrows_server.open(tmp_path, device="cpu") as db:
        make(db)
        db.write(put, write_id="to the old table")
        db.drop_table("T")
        make(db)
        version = db.write(put, write_id="to the new table")
    with hotrows_server.open(tmp_path, device="cpu") as db:
        assert db.write(put, write_id="to the new table") == version
        for ops, name in (
            (put, "to the old table"),
            ([Put("T", [0], [[5, 6]])], "to the new table"),
        ):
            with pytest.raises(Conflict):
                db.write(ops, write_id=name)


def test_a_named_id_outlasts_the_time_of_generated_ones():
    with (
        LocalServer("--device", "cpu", "--write-id-seconds", "0.1") as server,
        hotrows.connect(server.address) as db,
    ):
        table = make(db, optimizer=SGD(lr=0.5))
        version = db.write(STEP, write_id="named")
        time.sleep(0.5)
        assert db.write(STEP, write_id="named") == version
        assert table[0].tolist() == [0.5, 1.5]


def fill_write_ids(db, kind):
    """Fill an engine's record of one kind of write id, as if it had just forgotten an id."""
    records = np.zeros((MAX_WRITE_IDS, 4), np.uint64)
    records[:, 0] = records[:, 1] = np.arange(1, MAX_WRITE_IDS + 1)
    records[:, 3] = {"generated": 1, "named": 2}[kind] << 30
    engine_of(db).restore_write_ids(7, records.view(np.uint8).ravel(), [0.0, 0.0])


def test_each_kind_of_id_has_a_count_of_its_own(local):
    fill_write_ids(local, "generated")
    version = local.write([], write_id="named")
    for _ in range(3):
        local.write([], write_id=new_write_id())
    saved = engine_of(local).save_write_ids(2**62)[0].view(np.uint64).reshape(-1, 4)
    assert np.bincount((saved[:, 3] >> 30 & 3).astype(int)).tolist() == [0, MAX_WRITE_IDS, 1]
    assert local.write([], write_id="named") == version


def test_a_retry_applies_after_a_restart_of_hours(local):
    fill_write_ids(local, "generated")  # A busy server is in this state.

    def retry(age, version):
        fields = {"epoch": 7, "age": age, "version": version}
        request = pb.WriteRequest(write_id=new_write_id(), retry=fields)
        return engine_of(local).write(request.SerializeToString(), 10, False)

    assert retry(age=23 * 3600, version=1000) == 1
    for age, version in ((25 * 3600, 1000), (3600, 0), (3600, 1)):
        with pytest.raises(OutcomeUnknown) as caught:
            retry(age, version)
        assert caught.value.reason == "WRITE_FORGOTTEN"


def test_the_sdk_marks_its_own_ids_and_says_which_version_it_had_seen(server, remote, kind):
    make(remote)
    with LossyProxy(server.address) as proxy:
        db = connect(kind, proxy.address)
        version = db.write(STEP)
        proxy.fates = ["request"]
        db.write(STEP)
        db.close()
    assert all(write.write_id.startswith("hotrows-auto-") for write in proxy.writes)
    assert proxy.writes[-1].retry.version == version


@pytest.mark.parametrize("write_id", ["", "é" * 65, 7, b"a", "\ud800"], ids=lambda v: ascii(v)[:9])
def test_an_invalid_write_id_is_rejected(local, write_id):
    with pytest.raises(InvalidRequest, match="write_id"):
        local.write([], write_id=write_id)


def test_duplicates_in_the_queue_apply_once(local):
    table, engine = make(local, optimizer=SGD(lr=0.5)), engine_of(local)
    engine.begin_write_barrier(60)
    with ThreadPoolExecutor(12) as threads:
        futures = [threads.submit(local.write, STEP, write_id=str(i % 2)) for i in range(12)]
        until(lambda: engine.queued == 12)
        engine.end_write_barrier()
    assert sorted(future.result() for future in futures) == [2] * 6 + [3] * 6
    assert table[0].tolist() == [0, 1]


def test_many_ids_are_all_remembered(local):
    names = [f"write {n}" for n in range(20_000)]
    versions = [local.write([], write_id=name) for name in names]
    assert versions == list(range(1, 20_001))
    assert [local.write([], write_id=name) for name in names] == versions


def test_any_grpc_client_can_retry(server, remote):
    table = make(remote, optimizer=SGD(lr=0.5))
    op = {"update": {"table": "T", "ids": {"ints": [0]}, "gradients": {"floats": [1, 1]}}}
    with grpc.insecure_channel(server.address) as channel:
        stub, name = HotrowsStub(channel), fresh_id()
        epoch = stub.GetStatus(pb.GetStatusRequest()).epoch
        retry = pb.WriteRequest(ops=[op], write_id=name, retry={"epoch": epoch, "age": 1})
        assert stub.Write(retry) == stub.Write(retry)
        for fields, code in (
            ({"write_id": "hotrows-auto-1", "retry": {"epoch": epoch, "age": 86_401}}, "UNKNOWN"),
            ({"write_id": "new", "retry": {"epoch": epoch, "age": np.nan}}, "INVALID_ARGUMENT"),
            ({"write_id": "new", "retry": {"age": 1}}, "INVALID_ARGUMENT"),
            ({"retry": {"epoch": epoch}}, "INVALID_ARGUMENT"),
            ({"write_id": "x" * 129}, "INVALID_ARGUMENT"),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                stub.Write(pb.WriteRequest(ops=[op], **fields))
            assert caught.value.code().name == code
    assert table[0].tolist() == [0.5, 1.5]
