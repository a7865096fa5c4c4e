"""These tests run every dashboard and alert query in a real Prometheus that scrapes a server."""

import re
import time

import numpy as np
import pytest
from deploy_support import alerts, panel_queries
from prometheus_support import OF_SHARDS, on_no_panel, scraping

import hotrows
from examples.local_server import LocalServer
from hotrows_server.dense import nn
from support import need_tool, until

TOKEN = "c3" * 32
# hotrows_gpu_seconds is there on the CPU backend too.
NEEDS_GPU = re.compile(r"hotrows_gpu_(?!seconds)")


def load(db, stranger):
    """Exercise each kind of table, op and cache miss, plus an error and a denied call.

    Half of the user keys are absent.
    """
    ids, rows = np.arange(64), np.ones((64, 8), np.float32)
    users = db.create_table("users", dim=8, optimizer=hotrows.Adagrad(), exist_ok=True)
    clicks = db.create_table("clicks", dim=8, placement="host", cache_bytes=1 << 16, exist_ok=True)
    for table in (users, clicks):
        table.put(ids, rows)
        table.update(ids, rows)
        table.delete([-1])
    users.lookup(ids + 32)
    clicks.pool([ids])
    db.compute("Relu", rows)
    if not db.models():
        db.load_model("ctr", nn.Sequential(nn.Linear(rows)))
    db.model("ctr").run({"input": rows})
    users.search(rows[:1], k=3)
    db.snapshot()
    with pytest.raises(hotrows.NotFound):
        db.table("missing")
    with pytest.raises(hotrows.Denied):
        stranger.tables()


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    need_tool("prometheus")
    data = str(tmp_path_factory.mktemp("data"))
    options = "--device", device, "--data", data, "--slow-request-seconds", "0"
    with LocalServer(*options, HOTROWS_TOKEN=TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with (
        scraping([server], tmp_path_factory.mktemp("prometheus")) as prometheus,
        hotrows.connect(server.address, token=TOKEN, timeout=60) as db,
        hotrows.connect(server.address, token="wrong", timeout=60) as stranger,
    ):

        def seen_under_load():
            load(db, stranger)
            time.sleep(0.05)
            # A rate needs several scrapes, and on a busy machine the latest may have timed out.
            prometheus.moment = time.time() - 0.5
            return prometheus.has_data(
                "changes(hotrows_absent_keys_total[5m]) >= 3 and on () up == 1"
            )

        until(seen_under_load, 90)
        yield prometheus


def test_each_panels_queries_return_data(prometheus, device):
    empty = [(title, expr) for title, expr in panel_queries() if not prometheus.has_data(expr)]
    assert empty == [
        (title, expr)
        for title, expr in panel_queries()
        if OF_SHARDS.search(expr) or (device == "cpu" and NEEDS_GPU.search(expr))
    ]


def test_panels_show_what_happened(prometheus):
    def shown(title, label):
        (expr,) = (expr for name, expr in panel_queries() if name == title)
        return {labels[label]: value for labels, value in prometheus.query(expr)}

    assert shown("Server", "job") == {"hotrows": 2}
    assert shown("Rows held", "table") == {"users": 64, "clicks": 64}
    assert list(shown("Errors", "error")) == ["NotFound"]
    assert shown("Absent keys", "table") == {"users": pytest.approx(0.5, abs=0.25), "clicks": 0}
    assert {"lookup", "pool", "put", "update", "delete"} <= shown("p99 by op", "op").keys()
    assert not {"scan", "snapshot"} & shown("p99 by op", "op").keys()
    assert list(shown("Long requests", "op")) == ["snapshot"]
    assert {"lookup", "put"} <= shown("Slow requests", "op").keys()
    assert shown("Durability", "durability") == {"sync": 1}
    assert shown("Disk errors", "part") == {"log": 0, "files": 0}


def test_a_load_is_not_taken_for_slow_writes(server, prometheus):
    later = prometheus.at_present()
    with hotrows.connect(server.address, token=TOKEN, timeout=60) as db:
        db.load("loaded", np.ones((64, 8), np.float32))
    (long,) = (expr for title, expr in panel_queries() if title == "Long requests")
    until(lambda: "load" in {labels["op"] for labels, _ in later.query(long)})
    stages = [expr for title, expr in panel_queries() if title == "The mean write"]
    assert stages and not any(map(later.has_data, stages))


def test_every_metric_is_on_a_panel(server, prometheus):
    assert on_no_panel(server) == set()


def test_each_alert_compares_real_data(prometheus, device):
    """Query each side of each comparison separately.

    The whole expression proves nothing: an alert that is not firing returns no data, and so does an
    alert with a misspelt name or label.
    """
    for name, rule in alerts().items():
        firing = prometheus.query(rule["expr"])
        if OF_SHARDS.search(rule["expr"]):
            assert firing == [], name
            continue
        expected = device == "cuda" or not NEEDS_GPU.search(rule["expr"])
        # This server runs with sync durability only.
        expr = rule["expr"].replace('durability="async"', 'durability="sync"')
        first, *rest = re.split(r"\s(?:and|or|unless)\s+(on \(.*?\))?", expr)
        matchings = ["", *(on or "" for on in rest[::2])]
        clauses = [re.split(r"\s(?:==|<|>)\s", clause) for clause in (first, *rest[1::2])]
        for left, right in clauses:
            assert prometheus.has_data(left) == expected, name
            assert re.fullmatch(r"[\d.\s]+", right) or prometheus.has_data(right), name
        # Check that the labels match between the sides of a comparison, and between clauses.
        joined = " and ".join(
            f"{on} ({left}) - ({right})"
            for on, (left, right) in zip(matchings, clauses, strict=True)
        )
        assert prometheus.has_data(joined) == expected, name


def test_prometheus_evaluates_the_rules(prometheus):
    def health():
        groups = prometheus.get("rules")["groups"]
        return {rule["name"]: rule["health"] for group in groups for rule in group["rules"]}

    until(lambda: "unknown" not in health().values())
    assert health() == dict.fromkeys(alerts(), "ok")
