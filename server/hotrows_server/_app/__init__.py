"""This package has the two entry points: the server, and the engine in the caller's process."""
