"""This module builds the PromQL expressions that the panels share."""

DURATION = "hotrows_request_duration_seconds"
# These ops can take minutes, which would make all other ops unreadable on the same axis.
LONG_OPS = "load|snapshot|rollback"


def rate(series: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series}[$__rate_interval]))"


def events(counter: str, by: str = "") -> str:
    """Return a counter's increase per interval, for events that are too rare to show as a rate."""
    return f"sum by ({by}) (increase({counter}[$__rate_interval]))"


def total(gauge: str, by: str = "") -> str:
    """Return the sum of a gauge over all servers."""
    return f"sum by ({by}) ({gauge})"


def defined(expr: str) -> str:
    """Drop the NaN values of idle series, which would otherwise fill the legend."""
    return f"({expr}) >= 0"


def mean(histogram: str, labels: str = "", by: str = "") -> str:
    return f"{rate(f'{histogram}_sum{labels}', by)} / {rate(f'{histogram}_count{labels}', by)}"


def quantile(q: float, histogram: str, by: str, labels: str = "") -> str:
    buckets = rate(f"{histogram}_bucket{labels}", f"{by}, le")
    return defined(f"histogram_quantile({q}, {buckets})")
