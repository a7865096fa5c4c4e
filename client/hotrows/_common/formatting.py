"""Sizes as people read them."""


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def brief(value: object) -> str:
    """Return a user's value as it may appear in a message: escaped, and cut short."""
    shown = ascii(value)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
