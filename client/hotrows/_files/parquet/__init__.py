"""This package reads and writes Parquet files."""
