"""These tests run the shard panels' and alerts' queries in a Prometheus that scrapes two shards."""

import contextlib
import re
import time

import numpy as np
import pytest
from deploy_support import alerts, panel_queries
from prometheus_support import OF_SHARDS, on_no_panel, scraping

import hotrows
from examples.local_server import LocalServer
from support import ROOT, need_tool, scrape, until


def shown(prometheus, title, *labels):
    expr = next(expr for name, expr in panel_queries() if name == title)
    series = prometheus.query(expr)
    return {" ".join(found[label] for label in labels): value for found, value in series}


@pytest.mark.sleeps
def test_the_panels_show_each_shard_and_then_one_that_is_lost(tmp_path):
    need_tool("prometheus")
    with contextlib.ExitStack() as stack:
        options = "--device", "cpu", "--cluster", "ads", "--shard"
        servers = [stack.enter_context(LocalServer(*options, f"{i}/2")) for i in range(2)]
        prometheus = stack.enter_context(scraping(servers, tmp_path))
        db = stack.enter_context(hotrows.connect([each.address for each in servers], timeout=60))
        # Shard 0 has ids 0, 2 and 4, and shard 1 has 1 and 3.
        table = db.load("items", np.ones((5, 8), np.float32))

        def seen_under_load():
            table.lookup([0, 1, 2])
            time.sleep(0.05)
            # A rate needs several scrapes, and on a busy machine the latest may have timed out.
            prometheus.moment = time.time() - 0.5
            return prometheus.has_data(
                'count(changes(hotrows_rows_total{op="lookup"}[5m]) >= 3) == 2 and sum(up) == 2'
            )

        until(seen_under_load, 90)
        # Run every query, because a query that works with one server can fail with two.
        empty = [(title, expr) for title, expr in panel_queries() if not prometheus.has_data(expr)]
        assert [title for title, expr in empty if OF_SHARDS.search(expr)] == []
        assert shown(prometheus, "Shards up", "cluster", "serving", "shards") == {"ads 2 2": 1}
        assert shown(prometheus, "Rows by shard", "shard") == {"0": 3, "1": 2}
        assert shown(prometheus, "Rows held", "table") == {"items": 5}
        assert shown(prometheus, "Imbalance", "cluster") == {"ads": pytest.approx(3 / 2.5 - 1)}
        firing = {name for name, rule in alerts().items() if prometheus.query(rule["expr"])}
        assert not firing & {"HotrowsShardMissing", "HotrowsSwitchStaged"}

        assert on_no_panel(servers[0]) == set()
        page = (ROOT / "docs/metrics.md").read_text()
        names = {re.sub("_(bucket|sum|count)$", "", each.name) for each in scrape(servers[0])}
        assert {name for name in names if "hotrows" in name and f"`{name}`" not in page} == set()

        servers[1].stop()
        later = prometheus.at_present()
        until(lambda: later.has_data(alerts()["HotrowsShardMissing"]["expr"]))
        until(lambda: shown(later, "Shards up", "serving", "shards") == {"1 2": 0})
