"""This package reads by lane: a plain socket, which the server answers without gRPC or Python."""
