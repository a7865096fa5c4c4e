"""This package infers a file's header, its keys, its values and the order of its parts.

When a layout is ambiguous, it raises an error that names the option which resolves the ambiguity.
"""
