"""Prometheus metrics. Labels come from fixed lists, or are the names of tables that exist."""

from hotrows_server._metrics.http import serve_http
from hotrows_server._metrics.registry import Metrics
from hotrows_server._metrics.tally import Tally

__all__ = ["Metrics", "Tally", "serve_http"]
