"""This package generates the Grafana dashboard. `make dashboard` runs it."""
