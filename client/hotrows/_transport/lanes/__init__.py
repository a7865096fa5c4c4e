"""The short cut for reads: plain sockets, which the server answers with no Python."""
