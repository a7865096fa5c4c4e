import contextlib

import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import Lookup, Pool
from support import ROOT, make, metric, scrape


def test_metrics_count_what_happened(device):
    with LocalServer("--device", device) as server, hotrows.connect(server.address) as db:
        table = make(db, optimizer=hotrows.Adagrad())
        for _ in range(10):
            table[[0, 1, 2]]
        db.read([Lookup("T", [0]), Pool("T", [[0, 1]])])
        table.update([0, 0], [[1, 1], [1, 1]])
        with pytest.raises(hotrows.NotFound):
            db.table("U")

        duration = "hotrows_request_duration_seconds"
        counts = {
            op: metric(server, f"{duration}_count", op=op)
            for op in ("lookup", "read", "put", "update", "pool")
        }
        assert counts == {"lookup": 10, "read": 1, "put": 1, "update": 1, "pool": 0}
        assert (
            min(float(s.labels["le"]) for s in scrape(server) if s.name == f"{duration}_bucket")
            == 10e-6
        )
        rows = {
            op: metric(server, "hotrows_rows_total", table="T", op=op)
            for op in ("lookup", "pool", "put", "update")
        }
        assert rows == {"lookup": 31, "pool": 2, "put": 4, "update": 2}
        for kind, count in (("read", 11), ("write", 2)):
            assert metric(server, "hotrows_queue_wait_seconds_count", kind=kind) == count
            assert metric(server, "hotrows_batch_requests_sum", kind=kind) == count
            assert metric(server, "hotrows_gpu_seconds_count", kind=kind) == count
            assert metric(server, "hotrows_gpu_seconds_sum", kind=kind) > 0
        assert metric(server, "hotrows_errors_total") == 1
        assert metric(server, "hotrows_errors_total", status="NOT_FOUND", error="NotFound") == 1
        for part in ("rows", "optimizer"):
            assert metric(server, "hotrows_table_memory_bytes", table="T", part=part) == 32

        words = db.create_table("w", dim=2, key_type="string", placement="host", cache_bytes=999)
        words.put(["a", "b"], [[1, 1], [2, 2]])
        words.delete(["b"])
        words.pool([["a", "b", "c", "pad"]], padding_id="pad")
        with pytest.raises(hotrows.KeyNotFound):
            words["b"]
        table.lookup([0, 9], missing="skip")
        for _ in range(200):
            words["a"]
        assert metric(server, "hotrows_absent_keys_total", table="w") == 3
        assert metric(server, "hotrows_absent_keys_total", table="T") == 1
        assert metric(server, "hotrows_table_rows", table="w") == 1
        assert metric(server, "hotrows_rows_total", table="w", op="delete") == 1
        assert metric(server, f"{duration}_count", op="delete") == 1
        assert metric(server, "hotrows_cache_reads_total", table="w") == 201
        assert metric(server, "hotrows_cache_reads_total", table="w", result="hit") > 100
        assert {
            (s.labels["part"], s.labels["placement"])
            for s in scrape(server)
            if s.name == "hotrows_table_memory_bytes" and s.labels["table"] == "w" and s.value
        } == {("rows", "host"), ("strings", "host"), ("index", "device"), ("cache", "device")}

        documented = (ROOT / "docs/metrics.md").read_text()
        for name in {s.name for s in scrape(server) if s.name.startswith("hotrows")}:
            assert (
                f"`{name.removesuffix('_bucket').removesuffix('_count').removesuffix('_sum')}`"
                in documented
            )


def test_a_client_cannot_add_series(server, remote):
    def series():
        return {(sample.name, *sorted(sample.labels.items())) for sample in scrape(server)}

    before = series()
    for i in range(50):
        for name in (f"absent{i}", f'bad"\n{i}'):
            with contextlib.suppress(hotrows.NotFound, hotrows.InvalidRequest):
                remote.read([Lookup(name, [0])])
        make(remote, name=f"brief{i}")[0]
        remote.drop_table(f"brief{i}")
    assert series() == before


def test_the_number_of_tables_is_bounded(local):
    for i in range(4096):
        local.create_table(f"t{i}", dim=1, num_rows=1)
    with pytest.raises(hotrows.InvalidRequest, match="4096 tables, which is the limit"):
        local.create_table("more", dim=1, num_rows=1)
