"""This module holds the version, which both packages' builds read."""

__version__ = "0.1.0"
