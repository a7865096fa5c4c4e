"""This package turns N stopped data directories into M new ones, copying rows as stored bytes."""
