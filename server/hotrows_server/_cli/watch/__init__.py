"""This package is the live view behind `hotrows status --watch`."""
