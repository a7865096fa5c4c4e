"""Keeps the port that workers share from any other server."""

import socket

from hotrows_server._rpc.addresses import Address


class SharedPort:
    """Workers listen with SO_REUSEPORT, so a second server's could join them without a word.

    While any listens, that server finds the port in use. This covers the moments when none does.
    """

    def __init__(self, address: Address) -> None:
        family, target = address.require_free("--listen")
        self._claim = socket.socket(socket.AF_UNIX)
        # Never listening, it takes no calls, but the port is not handed out as a free one.
        self._holder = socket.socket(family)
        try:
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                self._holder.setsockopt(socket.SOL_SOCKET, option, 1)
            self._holder.bind(target)
            host, port = self._holder.getsockname()[:2]
            self._claim.bind(f"\0hotrows-port-{host}-{port}")
        except OSError as error:
            raise address.refusal("--listen", error) from None
        self.address = address._replace(port=port)
