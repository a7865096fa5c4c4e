"""These tests check that the dashboard's JSON is up to date and uses the right data source."""

import json
import sys

from deploy_support import dashboard, read_yaml, run

from support import ROOT


def test_the_json_is_current(tmp_path):
    run(sys.executable, "-m", "deploy.dashboard", tmp_path / "new.json", cwd=ROOT, check=True)
    assert json.loads((tmp_path / "new.json").read_text()) == dashboard(), "run make dashboard"


def test_each_panel_is_explained_and_has_the_provisioned_source():
    (source,) = read_yaml("grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    scrapes = read_yaml("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == scrapes
    panels = [panel for panel in dashboard()["panels"] if panel["type"] != "row"]
    assert len({panel["title"] for panel in panels}) == len(panels) > 0
    for panel in panels:
        field = panel["fieldConfig"]["defaults"]
        assert panel["description"] and field["unit"] and field["noValue"]
        assert panel["datasource"] == {"type": source["type"], "uid": source["uid"]}
