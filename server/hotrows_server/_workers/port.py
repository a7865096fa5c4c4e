"""Keeps the port that workers share from any other server."""

import socket

from hotrows_server._grpc.addresses import Address


def _reusable_socket(family: socket.AddressFamily) -> socket.socket:
    shared = socket.socket(family)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        shared.setsockopt(socket.SOL_SOCKET, option, 1)
    return shared


class SharedPort:
    """A socket that is bound, and takes no calls. With it, the port is in use between workers too.

    Only a socket with SO_REUSEPORT can join it, and every server first tries one without.
    """

    def __init__(self, address: Address) -> None:
        family, target = address.require_free("--listen")
        self._holder = _reusable_socket(family)
        try:
            # SO_REUSEADDR gets it past an earlier server's last connections, but would let others
            # past it. Linux goes on thinking that it is set until some socket has listened.
            self._holder.bind(target)
            self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            with _reusable_socket(family) as temporary:
                temporary.bind(self._holder.getsockname())
                temporary.listen()
        except OSError as error:
            raise address.listen_error("--listen", error) from None
        self.address = address._replace(port=self._holder.getsockname()[1])
