"""Polls a server, through its absences and restarts."""

import datetime
import time
from collections.abc import Iterator
from typing import Any

import hotrows
from hotrows_server._cli.watch.rates import Reading, figures

Frame = dict[str, Any]


def frames(db: hotrows.Client, address: str, interval: float) -> Iterator[Frame]:
    """Yield a frame at once, and then one each interval."""
    last: Reading | None = None
    away, restarted_at = False, None
    while True:
        began = time.monotonic()
        try:
            text = db._metrics()
        except (hotrows.Unavailable, hotrows.Timeout, hotrows.Overloaded) as error:
            away = True
            yield {"time": _clock(), "server": address, "up": False, "error": str(error)}
        else:
            now = Reading(text, time.monotonic())
            if last is not None and not now.follows(last):
                last, restarted_at = None, _clock()
            about = {"time": _clock(), "server": address, "up": True, "restarted_at": restarted_at}
            # A rate over an absence would not be that of the last interval.
            yield about | figures(now, None if away else last)
            last, away = now, False
        # Always some pause, so that a server that is slow to answer is not polled flat out.
        time.sleep(max(began + interval - time.monotonic(), interval / 2))


def _clock() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")
