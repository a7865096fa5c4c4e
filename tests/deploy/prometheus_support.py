"""This module runs a real Prometheus, and finds the metrics that no dashboard panel shows."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
import yaml
from deploy_support import DEPLOY, panel_queries, read_yaml

from support import need_tool, scrape, until

# Only shards export these metrics.
OF_SHARDS = re.compile("hotrows_shard_info|hotrows_staged_switches")


class Prometheus:
    """A `Prometheus` is a client of a running Prometheus server's HTTP API."""

    def __init__(self, address):
        self._address = address
        # Queries are evaluated at this time, or at the current time if it is None.
        self.moment = None

    def at_present(self):
        return Prometheus(self._address)

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=30) as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as error:
            pytest.fail(f"{parameters}: {error.read().decode()}")

    def query(self, expr):
        """Return the labels and the value of each series in the result."""
        expr = expr.replace("$__rate_interval", "5m")
        data = self.get("query", query=expr, time=self.moment or time.time())
        return [(series["metric"], float(series["value"][1])) for series in data["result"]]

    def has_data(self, expr):
        return any(math.isfinite(value) for _, value in self.query(expr))


@contextlib.contextmanager
def scraping(servers, folder):
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    targets = [urllib.parse.urlsplit(server.metrics_url).netloc for server in servers]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    log = folder / "log"
    with log.open("w") as file:
        command = [need_tool("prometheus"), *options, "--web.listen-address=127.0.0.1:0"]
        process = subprocess.Popen(command, cwd=folder, stderr=file)
    try:

        def ready():
            assert process.poll() is None, log.read_text()
            return "Server is ready" in log.read_text() and "Listening on" in log.read_text()

        until(ready, 60)
        yield Prometheus(re.search(r'Listening on".* address=(\S+)', log.read_text())[1])
    finally:
        process.kill()
        process.wait()


def on_no_panel(server):
    def family(name):
        return re.sub("_(bucket|sum|count|total|created)$", "", name)

    served = {family(s.name) for s in scrape(server) if s.name.startswith("hotrows_")}
    assert "hotrows_table_rows" in served
    return served - {family(name) for _, q in panel_queries() for name in re.findall(r"\w+", q)}
