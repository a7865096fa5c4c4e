"""This package routes requests to the shards of a cluster. All routing is done by the client."""
