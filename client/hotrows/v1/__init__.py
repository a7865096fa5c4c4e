"""Stubs generated from proto/hotrows/v1 by `make stubs`."""
