"""Models and releases are named by the rules for tables."""

from hotrows import InvalidRequest
from hotrows_server import _native


def check_name(name: str, of: str) -> None:
    try:
        _native.check_table_name(name)
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("table", of, 1)) from None
