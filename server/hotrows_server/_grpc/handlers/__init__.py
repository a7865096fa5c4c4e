"""This package has the gRPC handlers, which connect each RPC to the service."""
