"""This package is the `hotrows` command."""
