"""Makes whatever stops a read an InvalidRequest that starts with the name of its source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hotrows._errors import InvalidRequest


def refusal(name: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{name}: {cause}", source=name)


@contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        folder = name.rstrip(os.sep) + os.sep
        if error.source is not None and (error.source == name or error.source.startswith(folder)):
            raise
        raise error._with(f"{name}: {error._problem}", source=name) from None
    except OSError as error:
        what = error.filename if error.filename not in (None, name) else "it"
        raise refusal(name, f"cannot read {what}: {error.strerror or error}") from None
