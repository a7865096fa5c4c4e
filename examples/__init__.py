"""This package holds example programs that use hotrows.

Run them from the root of a checkout, as in `python -m examples.demo`.
"""
