"""This package has the benchmarks of the write log, snapshots and loading files."""
