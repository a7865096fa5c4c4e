"""This module draws a progress bar in the terminal, so that the SDK needs no library for that."""

import sys
import time
from typing import Self

_WIDTH, _SECONDS = 30, 0.1


class Progress:
    """A `Progress` is a bar that shows on standard error how many rows a load has sent."""

    def __init__(self, title: str, total: int, shown: bool | None) -> None:
        """If `shown` is None, show the bar only when standard error is a terminal."""
        self._stream = sys.stderr
        self._shown = self._stream is not None and (
            self._stream.isatty() if shown is None else shown
        )
        self._title, self._total = title, total
        self._began = self._drawn = time.monotonic()
        self._done = 0

    def advance(self, rows: int) -> None:
        self._done += rows
        if self._shown and time.monotonic() - self._drawn >= _SECONDS:
            self._draw()

    def _draw(self, end: str = "") -> None:
        self._drawn = time.monotonic()
        share = self._done / self._total if self._total else 1.0
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, "-")
        line = f"\r[{bar}] {share:4.0%} {self._done:,} rows, {self._drawn - self._began:.1f} s"
        print(line, end=end, file=self._stream, flush=True)

    def __enter__(self) -> Self:
        if self._shown:
            print(self._title, file=self._stream, flush=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._draw("\n")
