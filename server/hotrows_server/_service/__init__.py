"""This package implements each RPC, independently of the transport that brought it."""
