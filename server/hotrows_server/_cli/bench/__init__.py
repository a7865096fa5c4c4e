"""This package is the load generator behind `hotrows bench`."""
