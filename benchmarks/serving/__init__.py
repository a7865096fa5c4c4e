"""This package has the benchmarks of a running server and of shards."""
