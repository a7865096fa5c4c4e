"""This module runs `hotrows status --watch`, in a terminal or into a pipe."""

import json
import os
import signal
import sys
from collections.abc import Iterator

from rich.live import Live
from rich.text import Text

from hotrows_server._cli import common
from hotrows_server._cli.watch.frames import Frame, frames
from hotrows_server._cli.watch.view import Screen, lines_of


def _draw(polled: Iterator[Frame], address: str) -> None:
    waiting = Text(f"Asking {address}...")
    with Live(waiting, console=common.console(), screen=True, refresh_per_second=1) as live:
        live.refresh()
        for frame in polled:
            live.update(Screen(frame), refresh=True)


def _print(polled: Iterator[Frame], as_json: bool) -> None:
    for number, frame in enumerate(polled):
        if number == 0 and frame["up"]:
            continue  # The first frame has no rates, and `head` would show only that frame.
        if as_json:
            print(json.dumps(frame), flush=True)
        else:
            lines = lines_of(frame, sys.maxsize, None)
            print(*(line.plain for line in lines), "", sep="\n", flush=True)


def watch_server(target: common.ServerTarget, interval: float, as_json: bool) -> None:
    # Both signals raise KeyboardInterrupt, so that the terminal is restored.
    numbers = signal.SIGINT, signal.SIGTERM
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        with target.connect_single() as db:
            polled = frames(db, target.address, interval)
            if sys.stdout.isatty() and common.console().is_interactive and not as_json:
                _draw(polled, target.address)
            else:
                _print(polled, as_json)
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:
        # Otherwise Python would print an error when it flushes the output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
