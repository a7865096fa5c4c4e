"""This package runs loaded models, from a cache of recorded programs."""
