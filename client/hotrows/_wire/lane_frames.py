"""This module defines the frames of a lane, and the gRPC header by which a server offers one.

The frames must match native/lanes/frames.h.
"""

import enum
import struct
from typing import NamedTuple, Self

FORMAT = 3


class Method(enum.IntEnum):
    """A `Method` names the RPC whose request a frame holds. Only workers send the last two."""

    READ = 0
    WRITE = 1
    SEARCH = 2
    RUN_MODEL = 3
    COMPUTE = 4
    STREAM = 5
    RELEASE = 255


# The fields are the body's size, the method, this part's index, the number of parts, the client's
# number, the timeout, and the number that the parts of one request share.
request_head = struct.Struct("<IBBBxQdQ").pack

DONE, ERROR, NOT_RUN = range(3)
# The fields are the body's size, the status, the metrics' label, whether the request was a write,
# and the version.
REPLY_HEAD = struct.Struct("<IBB?xQ")

PART_UNIT = 64 << 10


def range_of_part(size: int, part: int, parts: int) -> tuple[int, int]:
    """Return the start and the end of one part of a body. A small body is wholly in the first."""
    step = -(-size // (parts * PART_UNIT)) * PART_UNIT
    return min(part * step, size), min((part + 1) * step, size)


def greeting(server: str) -> bytes:
    return f"hotrows lane {FORMAT} {server}\n".encode()


class NoLane(Exception):
    """A `NoLane` says that no lane can be used. Its text is the reason that users see."""


class LaneOffer(NamedTuple):
    """A `LaneOffer` tells a client how to open a lane.

    It travels in the headers of a gRPC stream, so only a caller that gRPC has admitted gets a key.
    """

    port: int
    server: str  # It identifies one run of one server, and is not a secret.
    key: str
    max_parts: int  # A large message may be spread over this many lanes.
    tls: bool

    def header(self, client: int) -> str:
        return (
            f"{FORMAT} {client} {self.port} {self.server} {self.key} {self.max_parts} {self.tls:d}"
        )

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
                client, port, server, key, max_parts, tls = rest.split(" ")
                return cls(int(port), server, key, int(max_parts), tls == "1"), int(client)
        except ValueError:
            pass
        raise NoLane(
            "the server's lane has another format than this SDK's; use one release for both"
        )
