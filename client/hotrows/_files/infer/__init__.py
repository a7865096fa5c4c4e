"""This package works out which parts of a file are its keys and which are its values."""
