"""This package defines the messages between the SDK and the server, and both import it."""
