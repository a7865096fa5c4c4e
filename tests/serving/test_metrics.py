"""These tests check that the metrics count what happened, in a bounded number of series."""

import contextlib
import gzip
import shutil
import time
import urllib.request

import numpy as np
import pytest

import hotrows
from examples.local_server import LocalServer
from hotrows import Lookup, Pool
from hotrows_server._engine.opening import MAX_MESSAGE_MIB, MAX_QUEUE, WRITE_ID_SECONDS, open_engine
from hotrows_server._metrics import Metrics
from hotrows_server._store import Store, catalog
from hotrows_server._store.disk.directory import Directory
from hotrows_server._store.disk.log_files import FILE_HEADER_BYTES
from hotrows_server._store.maintenance import StorageConfig
from support import ROOT, make, metric, scrape


def undocumented(server):
    page = (ROOT / "docs/metrics.md").read_text()
    names = {
        sample.name.removesuffix("_bucket").removesuffix("_count").removesuffix("_sum")
        for sample in scrape(server)
    }
    return {name for name in names if name.startswith("hotrows") and f"`{name}`" not in page}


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

        assert metric(server, "hotrows_storage_info", durability="none") == 1
        assert undocumented(server) == set()


def reading(server):
    """One scrape, by each series' short name and the values of its labels."""
    return {
        " ".join([sample.name.removeprefix("hotrows_"), *sample.labels.values()]): sample.value
        for sample in scrape(server)
    }


def backlog(now):
    return now["unsaved_tables"], now["unsaved_bytes"], now["log_limit_bytes"]


def test_storage_metrics_count_what_happened(device, tmp_path):
    data = tmp_path / "data"
    options = "--device", device, "--data", str(data), "--snapshot-log-mib", "1"
    with LocalServer(*options) as server, hotrows.connect(server.address, timeout=60) as db:
        table = db.create_table("T", dim=2, num_rows=1 << 18)
        for i in range(3):
            table.put([i], [[1, 2]])
        now, logged = reading(server), sum(file.stat().st_size for file in data.glob("*.log"))
        logged -= FILE_HEADER_BYTES
        assert now["storage_info sync"] == 1 and now["recovery_seconds"] > 0
        assert now["logged_bytes_total"] == now["log_size_bytes"] == logged > 0
        assert now["logged_writes_total"] == now["log_flush_seconds_count sync"] == 3
        assert backlog(now) == (1, 2 << 20, 2 << 20)
        assert 0 < now["disk_free_bytes"] < now["disk_total_bytes"] == shutil.disk_usage(data).total
        assert undocumented(server) == set()

        began = time.time()
        db.snapshot()
        with db.publish("r") as draft:
            draft.load("T", np.ones((100, 2), np.float32))
            now = reading(server)
        assert 0 <= now["snapshot_age_seconds"] <= time.time() - began
        assert 0 < now["snapshot_pause_seconds"] < now["snapshot_duration_seconds"]
        assert now["snapshots_total"] == now["request_duration_seconds_count snapshot"] == 1
        assert (now["log_size_bytes"], now["logged_bytes_total"]) == (0, logged)
        assert backlog(now) == (0, 0, 1 << 20)
        assert (now["draft_bytes"], now["releases_total publish"]) == (800, 0)

        now = reading(server)
        assert now["releases_total publish"] == 1
        assert now["draft_bytes"] == now["releases_total rollback"] == 0

        db.rollback("r")
        (in_the_way := data / "manifest.json.new").mkdir()
        with pytest.raises(hotrows.StorageError):
            db.create_table("U", dim=2)
        now = reading(server)
        in_the_way.rmdir()
        assert now["releases_total rollback"] == now["request_duration_seconds_count rollback"] == 1
        assert (now["disk_errors_total log"], now["disk_errors_total files"]) == (0, 1)


def test_a_scrape_is_compressed_if_the_scraper_accepts_that(server, remote):
    make(remote)
    request = urllib.request.Request(server.metrics_url, headers={"Accept-Encoding": "gzip"})
    with urllib.request.urlopen(request, timeout=30) as reply:
        assert reply.headers["Content-Encoding"] == "gzip"
        assert b'hotrows_table_rows{table="T"} 4.0\n' in gzip.decompress(reply.read())


def test_a_recovery_and_a_stop_show_as_such(tmp_path):
    engine = open_engine("cpu", MAX_MESSAGE_MIB, MAX_QUEUE, WRITE_ID_SECONDS)
    store = Store(engine, StorageConfig(Directory(tmp_path)))
    value = Metrics(store).registry.get_sample_value

    def seen():
        return [value(f"hotrows_{name}") for name in ("recovering", "stopping", "unsaved_tables")]

    with contextlib.closing(store):
        assert seen() == [1, 0, None]
        store.open()
        assert seen() == [0, 0, 0]
    assert seen() == [0, 1, 0]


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


def test_the_number_of_tables_is_bounded(local, monkeypatch):
    assert f"at most {catalog.MAX_TABLES:,}" in (ROOT / "docs/metrics.md").read_text()
    monkeypatch.setattr(catalog, "MAX_TABLES", 4)
    for i in range(4):
        local.create_table(f"t{i}", dim=1, num_rows=1)
    with pytest.raises(hotrows.InvalidRequest, match="4 tables, the limit"):
        local.create_table("more", dim=1, num_rows=1)


@pytest.mark.parametrize(
    ("settings", "gradients"),
    [
        ({"optimizer": hotrows.SGD(lr=1), "dtype": "float16"}, [1e5]),
        ({"optimizer": hotrows.SGD(lr=1e-9)}, [3e38, 3e38, -3e38]),  # Only a partial sum overflows.
        ({"optimizer": hotrows.SGD(lr=1e-9)}, [3e38, 3e38, -3e38] + [0] * 99),
        ({"optimizer": hotrows.Adagrad()}, [1e20]),
        ({"optimizer": hotrows.RowwiseAdagrad()}, [1e20]),
        ({"optimizer": hotrows.Adam(eps=0)}, [1e20]),
    ],
    ids=["row", "sum", "long sum", "adagrad", "rowwise", "adam"],
)
def test_a_step_that_saturates_is_counted(server, remote, settings, gradients):
    table = remote.create_table("T", dim=2, num_rows=2, **settings)
    table.update([0, 1], [[0, 1e4], [0, 0]])
    table.put([0], [[65_504, 0]])
    table.update([0], [[0, 0]])  # A value may stay at its dtype's largest.
    assert metric(server, "hotrows_saturated_steps_total", table="T") == 0
    table.update([1] * len(gradients), [[0, gradient] for gradient in gradients])
    table.update([0], [[1, 1]])
    assert metric(server, "hotrows_saturated_steps_total", table="T") == 1
