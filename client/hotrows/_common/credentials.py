"""This module reads and checks authentication tokens. Its error messages never include a token.

It also decodes the text files in which tokens and certificates are saved.
"""

import codecs
import os
import re

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief

_MAX_TOKEN_LENGTH = 1024


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark, as PowerShell and Notepad may save a file."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def checked_token(what: str, token: object) -> str:
    if not isinstance(token, str):
        raise InvalidRequest(f"{what} must be a str, not {type(token).__name__}")
    if not (token := token.strip()):
        raise InvalidRequest(f"{what} is empty; make a token with `openssl rand -hex 32`")
    if len(token) > _MAX_TOKEN_LENGTH or not re.fullmatch(r"[!-~]+", token):
        raise InvalidRequest(
            f"{what} must be one word of up to {_MAX_TOKEN_LENGTH:,} printable ASCII characters"
        )
    return token


def _read(variable: str, path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(4 * _MAX_TOKEN_LENGTH)
    except OSError as error:
        # Show the value only if it looks like a path, because it may be the token itself, set in
        # the wrong variable.
        shown = brief(path) if os.sep in path else "the file"
        raise InvalidRequest(
            f"cannot read {shown} that {variable} names: {error.strerror}"
        ) from None
    return decode_text(data)


def environment_token(variable: str, *, may_be_empty: bool = False) -> str | None:
    """Return the token in an environment variable, or in the file that `<variable>_FILE` names."""
    file_variable = f"{variable}_FILE"
    value, path = os.environ.get(variable), os.environ.get(file_variable)
    if value and path:
        raise InvalidRequest(f"{variable} and {file_variable} are both set; unset one")
    if path:
        return checked_token(f"the file that {file_variable} names", _read(file_variable, path))
    if may_be_empty and not value:
        return None
    if value is None and path is not None:
        raise InvalidRequest(f"{file_variable} is empty; name a file, or unset it")
    return None if value is None else checked_token(variable, value)
