"""This package chooses a CUDA compiler and builds hotrows.

It runs before any of hotrows' dependencies are installed.
"""
