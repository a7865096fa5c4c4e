"""This script is the container's health check. It exits with 0 if /healthz returns status 200."""

import os
import sys
from http.client import HTTPConnection, HTTPException  # urllib would go through $http_proxy.

port = os.environ["HOTROWS_METRICS"].rpartition(":")[2]
if not port.isdigit():
    sys.exit("the health check needs the metrics port: set HOTROWS_METRICS to HOST:PORT")
try:
    connection = HTTPConnection("127.0.0.1", int(port), timeout=4)
    connection.request("GET", "/healthz")
    reply = connection.getresponse()
    print(reply.status, reply.read().decode(errors="replace").strip())
except (OSError, HTTPException) as error:
    sys.exit(f"no answer on port {port}: {error}")
sys.exit(reply.status != 200)
