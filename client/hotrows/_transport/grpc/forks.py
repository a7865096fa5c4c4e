"""This module makes a fork safe for gRPC, and records when that was not possible.

A thread that is polling for gRPC during a fork leaves state behind that can abort the child, and
every open stream keeps such a thread. The streams are therefore ended before a fork.
"""

import os
import threading
import time
import weakref

from hotrows._transport.grpc.channel import Channel, Stream

_LONGEST_WAIT = 1.0  # Seconds that a fork waits for other threads' calls.
# gRPC gets this many seconds to finish with cancelled asyncio streams, because it does not report
# when it has.
SETTLE = 0.02

pid = os.getpid()
grpc_broken = False  # Whether this process was forked while gRPC was polling.

lock = threading.RLock()  # It is held while a blocking stream opens, and throughout a fork.
streams: set[Stream] = set()  # Blocking streams that gRPC has not finished with.
blocking_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
asyncio_channels: weakref.WeakSet[Channel] = weakref.WeakSet()  # Their poller cannot be stopped.


def _before() -> None:
    lock.acquire()
    if grpc_broken:
        return
    for stream in streams.copy():
        stream.usable = False
    for channel in asyncio_channels:
        channel.cancel_idle()
        time.sleep(SETTLE)
    give_up = time.monotonic() + _LONGEST_WAIT
    while streams and time.monotonic() < give_up:
        for channel in blocking_channels:
            channel.cancel_idle()
        time.sleep(0.001)


def _in_child() -> None:
    global pid, grpc_broken, lock
    pid, lock = os.getpid(), threading.RLock()
    grpc_broken = grpc_broken or bool(streams or asyncio_channels)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: lock.release(), after_in_child=_in_child
    )
