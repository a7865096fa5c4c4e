"""This package times every kind of call through every interface."""
