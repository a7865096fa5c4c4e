"""This package holds the benchmarks. README.md in this folder explains how to run them."""
