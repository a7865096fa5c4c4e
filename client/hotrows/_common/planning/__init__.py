"""This package converts ops to plans, which are the arrays and numbers that a transport sends."""
