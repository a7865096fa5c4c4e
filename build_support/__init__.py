"""Chooses a CUDA compiler and builds hotrows. It runs before any dependency is installed."""
