"""This package reduces ops to plans: the arrays and numbers that a transport sends."""
