"""This package has the benchmarks of dense ops, models and search."""
