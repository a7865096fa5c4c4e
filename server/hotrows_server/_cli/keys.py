"""Keys as commands take and print them."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import hotrows
from hotrows._common.formatting import brief


def _integer(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise hotrows.InvalidRequest(f"the table's keys are integers, not {brief(word)}") from None


def parse_keys(table: hotrows.Table, words: list[str]) -> list[Any]:
    return words if table.info().key_type == "string" else [_integer(word) for word in words]


@contextlib.contextmanager
def keys_must_exist() -> Iterator[None]:
    """Cut the SDK's advice from the error for an absent key: a command has no `missing=`."""
    try:
        yield
    except hotrows.KeyNotFound as error:
        raise error._with(advice="put it first") from None


def shown(key: int | str) -> str:
    """Quote a key that holds a tab, a line break or a code for the terminal."""
    return str(key) if str(key).isprintable() else json.dumps(key)
