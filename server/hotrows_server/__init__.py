"""This package has the hotrows server, and its engine for use in the caller's own process."""

from hotrows_server import dense
from hotrows_server._app.embedded import open

__all__ = ["dense", "open"]
