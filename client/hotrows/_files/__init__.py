"""This package reads tables and models from files, and exports tables to files."""
