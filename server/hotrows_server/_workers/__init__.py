"""Processes that take gRPC calls on behalf of the one that owns the device."""
