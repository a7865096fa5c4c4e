"""This package owns the catalog of tables and models, and the data directory."""

from hotrows_server._store.store import Store

__all__ = ["Store"]
