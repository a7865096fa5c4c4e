"""This module writes the dashboard's JSON to the path given on the command line."""

import json
import sys
from pathlib import Path

from .grafana import dashboard
from .panels import SECTIONS

Path(sys.argv[1]).write_text(json.dumps(dashboard("hotrows", SECTIONS), indent=2) + "\n")
