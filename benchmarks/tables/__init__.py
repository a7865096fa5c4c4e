"""This package has the benchmarks of lookups, pools and updates in the caller's process."""
