"""This module checks a call's token, and decides whether the call may read and write."""

import hashlib
import hmac
import logging
from collections.abc import Iterable
from typing import Any, Self

from hotrows import Denied, InvalidRequest
from hotrows._common.credentials import environment_token

_log = logging.getLogger("hotrows")

_SHORT_TOKEN = 16


def _digest(token: str) -> bytes:
    """Hash a token. Digests have one length, so a comparison cannot leak the token's length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Access:
    """An `Access` holds the server's access rules: its two tokens and --read-only."""

    def __init__(self, token: str | None, read_token: str | None, read_only: bool) -> None:
        if token is not None and token == read_token:
            raise InvalidRequest(
                "HOTROWS_READ_TOKEN is the same as HOTROWS_TOKEN, so its holders could write; "
                "give each its own"
            )
        self.needs_token = bool(token or read_token)
        self.read_only = read_only
        self._full = b"" if token is None else _digest(token)
        self._read = b"" if read_token is None else _digest(read_token)
        self.write_denial = Denied(
            "this is the read token, which changes nothing", advice="use the server's HOTROWS_TOKEN"
        )
        """The error for a write by a caller that may only read."""
        if read_only:
            self.write_denial = Denied("this server is --read-only, and changes nothing")

    @classmethod
    def from_environment(cls, read_only: bool) -> Self:
        tokens = {name: environment_token(name) for name in ("HOTROWS_TOKEN", "HOTROWS_READ_TOKEN")}
        for name, token in tokens.items():
            if token is not None and len(token) < _SHORT_TOKEN:
                _log.warning("%s is short enough to guess; use `openssl rand -hex 32`", name)
        return cls(tokens["HOTROWS_TOKEN"], tokens["HOTROWS_READ_TOKEN"], read_only)

    def check(self, metadata: Iterable[tuple[str, Any]]) -> Denied | None:
        """Raise `Denied` if a call may not read. If it may not write, return the error for that."""
        if not self.needs_token:
            return self.write_denial if self.read_only else None
        values = [value for key, value in metadata if key == "authorization"]
        if not values:
            raise Denied(
                "this server needs a token, and none was sent",
                advice="set HOTROWS_TOKEN, pass token= to connect, or send the header "
                "`authorization: Bearer TOKEN`",
            )
        scheme, _, token = values[0].partition(" ")
        if len(values) > 1 or scheme.lower() != "bearer":
            raise Denied("send the token in one header, as `authorization: Bearer TOKEN`")
        offered = _digest(token.strip())
        full = hmac.compare_digest(offered, self._full)
        read = hmac.compare_digest(offered, self._read)
        if not (full or read):
            raise Denied(
                "the token is wrong", advice="ask the server's operator for the current one"
            )
        return None if full and not self.read_only else self.write_denial
