"""This package has the server's Prometheus metrics.

The number of series is bounded: each label comes from a fixed list, or names a table or model.
"""

from hotrows_server._metrics.counters import RequestCounters
from hotrows_server._metrics.http import serve_http
from hotrows_server._metrics.registry import Metrics

__all__ = ["Metrics", "RequestCounters", "serve_http"]
