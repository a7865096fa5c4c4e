"""This package holds the stubs that `make stubs` generates from proto/hotrows/v1."""
