"""The load generator behind `hotrows bench`."""
