"""This package makes calls by lane: a socket that the server answers without gRPC."""
