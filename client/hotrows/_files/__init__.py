"""Reads and writes the files that tables come in."""
