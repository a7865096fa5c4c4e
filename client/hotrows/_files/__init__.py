"""This package reads and writes the file formats that tables and models are loaded from and
exported to.
"""
