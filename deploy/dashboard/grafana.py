"""This module builds panels and lays them out in Grafana's JSON model."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

Json = dict[str, Any]
Queries = Mapping[str, str]  # This maps each legend to its PromQL query.
Line = Sequence[Json]  # The panels of one line appear side by side.

_DATASOURCE = {"type": "prometheus", "uid": "prometheus"}
_COLUMNS = 24
_HEIGHTS = {"row": 1, "stat": 4, "timeseries": 8}


def _panel(kind: str, title: str, about: str, queries: Queries, field: Json, options: Json) -> Json:
    # A stat uses an instant query. With a range query, it would keep showing the last value of a
    # server that is gone.
    instant = kind == "stat"
    targets = [
        {
            "refId": ref,
            "expr": expr,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for ref, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False)
    ]
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": _DATASOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": field, "overrides": []},
        "options": options,
    }


def graph(
    title: str, about: str, unit: str, queries: Queries, *, empty: str, stacked: bool = False
) -> Json:
    """Return a time series panel. It shows the text `empty` when there is no data."""
    custom = {
        "fillOpacity": 50 if stacked else 0,
        "stacking": {"mode": "normal" if stacked else "none"},
    }
    field = {"unit": unit, "min": 0, "noValue": empty, "custom": custom}
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    return _panel("timeseries", title, about, queries, field, options)


def stat(
    title: str,
    about: str,
    unit: str,
    query: str,
    *,
    colors: Mapping[float | None, str] | None = None,
    words: Sequence[str] = (),
    name: str = "",
    each: bool = False,
    empty: str = "No answer",
) -> Json:
    """Return a panel that shows a current value.

    `colors` maps each threshold to the colour used from that value up, and its first key is None.
    `words` are shown in place of the values 0, 1 and so on. If `name` is given, that legend is
    shown instead of the value. If `each` is true, the panel shows one value per server, and names
    the servers if there are several.
    """
    steps = [
        {"value": start, "color": color} for start, color in (colors or {None: "text"}).items()
    ]
    texts = {str(value): {"text": word} for value, word in enumerate(words)}
    field = {
        "unit": unit,
        "noValue": empty,
        "color": {"mode": "thresholds"},
        "thresholds": {"mode": "absolute", "steps": steps},
        "mappings": [{"type": "value", "options": texts}] if words else [],
    }
    options = {
        "reduceOptions": {"calcs": ["lastNotNull"]},
        "colorMode": "value",
        "graphMode": "none",
        "textMode": "name" if name else "auto" if each else "value",
    }
    legend = name or ("{{instance}}" if each else title)
    return _panel("stat", title, about, {legend: query}, field, options)


def dashboard(title: str, sections: Mapping[str, Sequence[Line]]) -> Json:
    panels: list[Json] = []
    y = 0
    for heading, lines in sections.items():
        row: Json = {"type": "row", "title": heading, "collapsed": False, "panels": []}
        for line in [[row], *lines]:
            width = _COLUMNS // len(line)
            height = max(_HEIGHTS[panel["type"]] for panel in line)
            for i, panel in enumerate(line):
                place = {"x": i * width, "y": y, "w": width, "h": height}
                panels.append({"id": len(panels) + 1, "gridPos": place, **panel})
            y += height
    return {
        "uid": title,
        "title": title,
        "description": "Written by `make dashboard`, from deploy/dashboard/.",
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,  # All panels share one crosshair.
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "panels": panels,
    }
