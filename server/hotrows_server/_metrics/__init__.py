"""Prometheus metrics. Labels come from fixed lists, or are the names of tables that exist."""

from hotrows_server._metrics.counters import RequestCounters
from hotrows_server._metrics.http import serve_http
from hotrows_server._metrics.registry import Metrics

__all__ = ["Metrics", "RequestCounters", "serve_http"]
