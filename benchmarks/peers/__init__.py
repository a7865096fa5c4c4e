"""hotrows beside Redis and plain gRPC servers, over loopback: `python -m benchmarks.peers`."""
