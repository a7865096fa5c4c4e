"""This module imports the optional libraries that only some formats need, at their first use."""

import importlib
from typing import Any

from hotrows._common.errors import InvalidRequest

_PURPOSES = {
    "onnx": "loading a model",
    "pyarrow": "this kind of file",
    "torch": "a torch checkpoint",
}


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InvalidRequest(
            f"{_PURPOSES.get(package, 'this')} needs {package}, which cannot be imported "
            f"({error}); install it with `pip install {package}`"
        ) from None
