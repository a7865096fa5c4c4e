"""This package compares hotrows with Redis and with plain gRPC servers, over loopback."""
