"""The live view behind `hotrows status --watch`."""
