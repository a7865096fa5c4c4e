"""This package has the types and rules that the SDK and the server share."""
