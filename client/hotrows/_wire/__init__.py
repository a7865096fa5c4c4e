"""This package defines what travels between the SDK and the server. Both of them use it."""
