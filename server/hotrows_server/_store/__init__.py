from hotrows_server._store.store import METHODS, Method, Store

__all__ = ["METHODS", "Method", "Store"]
