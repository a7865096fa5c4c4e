"""This package keeps slow or greedy clients from using up the server."""
