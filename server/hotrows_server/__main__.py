"""This module runs the `hotrows` command for `python -m hotrows_server`."""

from hotrows_server._cli.main import main

main()
