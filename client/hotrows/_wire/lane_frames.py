"""This module defines the frames of a lane, and the gRPC header by which a server offers one.

The frames must match native/lanes/frames.h.
"""

import struct
from typing import NamedTuple, Self

FORMAT = 2

KEY, ROWS, READ, WRITE, STREAM, RELEASE = range(6)
# The fields are the body's size, the kind of request, the client's number and the timeout.
request_head = struct.Struct("<IB3xQd").pack

DONE, ERROR = range(2)  # The only other status says that the reply is too large for a lane.
# The fields are the body's size, the status, the op, whether it was a write, and the version.
REPLY_HEAD = struct.Struct("<IBB?xQ")


def key_frame(key: str) -> bytes:
    return request_head(len(key), KEY, 0, 0) + key.encode()


def greeting(server: str) -> bytes:
    return f"hotrows lane {FORMAT} {server}\n".encode()


class NoLane(Exception):
    """A `NoLane` says that no lane can be used. Its text is the reason that users see."""


class LaneOffer(NamedTuple):
    """A `LaneOffer` tells a client how to open a lane.

    It travels in the headers of a gRPC stream, so only a caller with read access gets the key.
    """

    port: int
    server: str  # It identifies one run of one server, and is not a secret.
    key: str
    largest_request: int

    def header(self, client: int) -> str:
        return " ".join(map(str, (FORMAT, client, *self)))

    @staticmethod
    def rejection(why: str) -> str:
        """Return the header of a server that offers no lane."""
        return f"none {why}"

    @classmethod
    def parse(cls, header: str | None) -> tuple[Self, int]:
        """Return the offer in a header and the client's number, or raise NoLane."""
        form, _, rest = (header or "none the server offers no lane").partition(" ")
        if form == "none":
            raise NoLane(rest)
        try:
            if form == str(FORMAT):
                client, port, server, key, largest = rest.split(" ")
                return cls(int(port), server, key, int(largest)), int(client)
        except ValueError:
            pass
        raise NoLane(
            "the server's lane has another format than this SDK's; use one release for both"
        )
