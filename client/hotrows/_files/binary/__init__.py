"""This package reads and writes the binary formats that store whole tensors."""
