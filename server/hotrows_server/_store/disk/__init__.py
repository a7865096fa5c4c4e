"""This package reads and writes the files of a data directory."""
