"""`hotrows serve`, with a thread that holds and releases writes on orders from standard input."""

import os
import sys
import threading

from hotrows_server import _cli
from hotrows_server._store import Store


def obey(engine):
    while order := os.read(0, 100).decode().strip():
        if order.startswith("hold"):
            engine.hold_writes(60)
        else:
            engine.release_writes()
        print("done", order, file=sys.stderr, flush=True)


def start_store(self, engine, start=Store.__init__):
    start(self, engine)
    threading.Thread(target=obey, args=(engine,), daemon=True).start()


Store.__init__ = start_store
_cli.main()
