"""What travels on a lane, as native/core/lanes/frames.h has it, and how a server offers one."""

import struct
from typing import NamedTuple, Self

FORMAT = 2

KEY, ROWS, READ, WRITE, STREAM, RELEASE = range(6)
# Its size, what it asks, the client, and the timeout.
request_head = struct.Struct("<IB3xQd").pack

DONE, ERROR, TOO_LARGE = range(3)
# Its size, its answer, its op, whether it writes, and the version.
REPLY_HEAD = struct.Struct("<IBB?xQ")
HAS_FOUND = 1 << 31


def key_frame(key: str) -> bytes:
    return request_head(len(key), KEY, 0, 0) + key.encode()


def greeting(server: str) -> bytes:
    return f"hotrows lane {FORMAT} {server}\n".encode()


class NoLane(Exception):
    """Its text says why reads go by gRPC."""


class LaneOffer(NamedTuple):
    """In a stream's headers, and so only for a caller that may read."""

    port: int
    server: str  # Which run of which server this is. No secret.
    key: str
    largest_request: int

    def header(self, client: int) -> str:
        return " ".join(map(str, (FORMAT, client, *self)))

    @staticmethod
    def refusal(why: str) -> str:
        """Return the header of a server that has no lane."""
        return f"none {why}"

    @classmethod
    def parse(cls, header: str | None) -> tuple[Self, int]:
        """Return it and the client's number, or raise NoLane."""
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
