"""This program imports the server once and forks it on request, since imports dominate a start.

It runs with disk.c preloaded. Each line of its input is a request in JSON, and gets one line back.
"""

import contextlib
import ctypes
import faulthandler
import gc
import io
import json
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from hotrows_server._cli import main as cli
from hotrows_server._native import Engine
from hotrows_server._service.admin import ADMIN_METHODS
from hotrows_server._store import maintenance
from hotrows_server._store.catalog import Catalog
from hotrows_server._store.disk import manifest_file
from hotrows_server._store.draft import Draft
from hotrows_server._store.host_copy import HostCopy, Part
from hotrows_server._store.maintenance import StorageMaintenance
from hotrows_server._store.releases import ReleaseManager

shim = ctypes.CDLL(None)
own = threading.local()


def during(activity, function):
    """Wrap a function so that disk.c knows its activity. The outermost activity counts."""

    def labelled(*args, **kwargs):
        if activity is None or getattr(own, "activity", None):
            return function(*args, **kwargs)
        own.activity = activity
        shim.disk_set_activity(activity.encode())
        try:
            return function(*args, **kwargs)
        finally:
            own.activity = None
            shim.disk_set_activity(b"log")

    return labelled


def label_activities():
    for owner, name, activity in [
        (StorageMaintenance, "open", "recovery"),
        (StorageMaintenance, "_maintain", "automatic snapshot"),
        (StorageMaintenance, "close", "stop"),
        (Draft, "_end_table", "load"),
        (Catalog, "_switch", "load"),
        (ReleaseManager, "publish", "publish"),
    ]:
        setattr(owner, name, during(activity, getattr(owner, name)))
    for name in ("CreateTable", "DropTable", "Rollback", "Snapshot"):
        method = ADMIN_METHODS[name]
        ADMIN_METHODS[name] = method._replace(
            run=during(method.rpc.label.removesuffix("_table"), method.run)
        )
    submit = ThreadPoolExecutor.submit
    ThreadPoolExecutor.submit = lambda self, function, /, *args, **kwargs: submit(
        self, during(getattr(own, "activity", None), function), *args, **kwargs
    )


def hurried():
    """Shorten the intervals of the server's background tasks."""
    maintenance._MAINTENANCE_SECONDS, maintenance._FLUSH_SECONDS, maintenance._RETRY_SECONDS = (
        0.02,
        0.05,
        0.05,
    )


def never_flushing():
    maintenance._FLUSH_SECONDS = 3600


def small_logs():
    is_due = StorageMaintenance._snapshot_is_due
    StorageMaintenance._snapshot_is_due = lambda self: (
        is_due(self) or self._catalog.log_bytes() > 48 << 10
    )


def appending():
    """Append changes even to a small manifest, and replace it about as often as a large one."""
    manifest_file._MIN_APPENDED_TO_BYTES = manifest_file._BLOCK_BYTES = 0
    encode = manifest_file._encode_first_line
    manifest_file._encode_first_line = lambda members: encode(members + b" " * 40_000)


def no_room_for_copies():
    host_array, make_room = Engine.host_array, HostCopy._make_room

    def note_part(self, part, size):
        own.part = part
        make_room(self, part, size)

    def refuse(self, size):
        if own.part is Part.INDEX:
            return host_array(self, size)
        os.write(2, b"no room for a copy\n")
        return None

    HostCopy._make_room, Engine.host_array = note_part, refuse


def endless_copies():
    """Make the first copy of a table that has had writes go on until it is cancelled."""
    fill = HostCopy.fill

    def endless(self, cancellation):
        if not self._table.changed_at:
            return fill(self, cancellation)
        HostCopy.fill = fill
        os.write(2, b"copying without end\n")
        for _ in range(30_000):
            cancellation.check()
            time.sleep(0.01)

    HostCopy.fill = endless


def endless_creates():
    """Make the creation of the table 'endless' go on until it is cancelled."""
    make_table = Engine.make_table

    def endless(self, name, settings, check):
        if name == "endless":
            os.write(2, b"creating without end\n")
            try:
                for _ in range(30_000):
                    check()
                    time.sleep(0.01)
            finally:
                os.write(2, b"no longer creating\n")
        return make_table(self, name, settings, check)

    Engine.make_table = endless


def endless_models():
    """Make the loading of a model take minutes, and ignore any cancellation."""

    def endless(self):
        os.write(2, b"optimising without end\n")
        time.sleep(300)

    Draft._end_model = endless


def import_all():
    """Start a server that fails as late as possible, to trigger the imports that happen late."""
    sys.argv[1:] = "serve", "--in-memory", "--device", "none"
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
        cli.main()
    logging.root.handlers.clear()


def take_orders():
    """Answer requests. This returns only in a forked child, with the request that started it."""
    children = set()
    for line in sys.stdin:
        order = json.loads(line)
        if "poll" in order:
            pid, status = os.waitpid(order["poll"], os.WNOHANG)
            children.discard(pid)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif reply := os.fork():
            children.add(reply)
        else:
            return order
        print(json.dumps(reply), flush=True)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    sys.exit()


def serve(order):
    log = os.open(order["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    os.environ.update(order["variables"])
    if order["disk"]:
        shim.disk_attach(*map(os.fsencode, order["disk"]))
    for change in order["changes"]:
        globals()[change]()
    sys.argv[1:] = order["arguments"]
    cli.main()


import_all()
label_activities()
gc.freeze()  # Otherwise the collector would make each child copy every page.
serve(take_orders())
