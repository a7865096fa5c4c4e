"""This package has the benchmarks of how well requests and tables share one server."""
