"""This module defines a client's TLS settings. Pickles name this module, so it cannot move."""

import os
from dataclasses import dataclass, field

from hotrows._common.certificates import Pem
from hotrows._common.errors import InvalidRequest


@dataclass(frozen=True, kw_only=True)
class TLS:
    """A `TLS` holds the certificates that a client trusts and presents.

    Each field is the path of a PEM file, or PEM as bytes. `ca` is the authority that signed the
    server's certificate, and by default the public authorities are trusted. `cert` and `key` are
    for a server that requires mutual TLS.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).copy().items():
            if isinstance(value, str) and "-----BEGIN" in value:
                object.__setattr__(self, name, value.encode())
            elif isinstance(value, str | os.PathLike):
                # An absolute path also works in a worker that has another working directory.
                object.__setattr__(self, name, os.path.abspath(value))
            elif value is not None and not isinstance(value, bytes):
                raise InvalidRequest(
                    f"the TLS {name} must be a path or PEM bytes, not {type(value).__name__}"
                )
        if (self.cert is None) != (self.key is None):
            raise InvalidRequest("a TLS client certificate and its key go together; give both")
