"""This module formats values, lists and sizes for error messages and other output."""

from collections.abc import Sequence


def brief(value: object) -> str:
    """Return a user's value for use in a message, escaped and truncated to 80 characters."""
    shown = ascii(value)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def format_list(items: Sequence[str], limit: int = 20) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more or "none"


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
