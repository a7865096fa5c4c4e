"""This module reads torch checkpoints. It loads only their weights, and never runs their code."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._files.binary.npy import open_zip
from hotrows._files.in_memory import key_tensor
from hotrows._files.infer.matrix import open_matrix
from hotrows._files.infer.named_tensors import open_named
from hotrows._files.optional_imports import require
from hotrows._files.source import CHUNK_BYTES, ReadOptions, Source, reject_other_options
from hotrows._files.tensors import SourceTensor, UnreadableTensor, array_tensor

# A checkpoint in torch's older format, which is not a zip archive, starts with this pickled number.
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def open_checkpoint(path: str, options: ReadOptions) -> Source:
    reject_other_options(options, "a torch checkpoint", "tensor", "key_column")
    torch = require("torch")
    content = _load(torch, path)
    if isinstance(content, torch.Tensor):
        reject_other_options(options, "a checkpoint of one unnamed tensor", "key_column")
        return open_matrix(path, "torch", array_tensor(content), options, reject_id_column=True)
    return open_named(path, "torch", _by_dotted_name(torch, content), options)


def _disallowed(torch: Any, path: str) -> list[str]:
    """Return the classes and functions that a checkpoint names, and that torch will not load."""
    try:
        return list(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except Exception:  # A damaged pickle can raise any exception.
        return []


def _load(torch: Any, path: str) -> Any:
    if torch.__version__ < (2, 6):
        raise InvalidRequest(
            f"torch {torch.__version__} can be made to run a checkpoint's code; upgrade it"
        )
    with open(path, "rb") as file:
        zipped = file.read(2) == b"PK"
    mappable = zipped and _check_archive(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:  # A damaged pickle can raise any exception.
        is_unpickling = isinstance(error, pickle.UnpicklingError)
        if is_unpickling and zipped and (names := _disallowed(torch, path)):
            raise InvalidRequest(
                f"it holds a disallowed pickled object, {brief(min(names))}, and loading that "
                "could run code",
                advice="save the tensors alone: torch.save(model.state_dict(), path)",
            ) from None
        # Report the unpickler's own error, because torch's wrapper advises an unsafe way of
        # loading.
        inner = error.__context__ if is_unpickling else None
        cause = str(inner or error).strip().partition("\n")[0]
        raise InvalidRequest(
            "it is damaged, cut short, or has a disallowed pickled object beside its weights: "
            f"{type(error).__name__} {brief(cause)}"
        ) from None


def _check_archive(path: str) -> bool:
    """Verify the archive's checksums, which torch does not do.

    Return whether it can be memory-mapped.
    """
    with open_zip(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise InvalidRequest("it is a TorchScript program; save its state_dict() instead")
        for member in members:
            if member.CRC:  # torch.save has an option to omit the checksums.
                with archive.open(member) as file:
                    while file.read(CHUNK_BYTES):
                        pass
    # torch would map compressed bytes as if they were values.
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _by_dotted_name(torch: Any, content: Any) -> dict[str, SourceTensor]:
    tensors: dict[str, SourceTensor] = {}
    seen = set()  # A pickled container can contain itself.
    left = [("", content)]
    while left:
        name, value = left.pop()
        is_list = isinstance(value, list | tuple)
        is_keys = is_list and value and all(isinstance(v, int | str | bytes | None) for v in value)
        tensor = None
        if is_keys:
            tensor = _key_list(value)
        elif isinstance(value, torch.Tensor):
            tensor = array_tensor(value)
        elif isinstance(value, Mapping):
            tensor = _vocabulary(value)
        if tensor:
            if name in tensors:
                raise InvalidRequest(f"two of its tensors are named {brief(name)}")
            tensors[name] = tensor
        elif (is_list or isinstance(value, Mapping)) and id(value) not in seen:
            seen.add(id(value))
            items = list(enumerate(value) if is_list else value.items())
            left += [(f"{name}.{key}" if name else str(key), item) for key, item in items[::-1]]
    return tensors


def _key_list(items: Any) -> SourceTensor:
    """Return a list of keys as a tensor.

    Checkpoints use lists because torch tensors cannot hold strings.
    """
    try:
        return key_tensor(items, ReadOptions())
    except InvalidRequest as error:
        return UnreadableTensor("a list", (len(items),), str(error))


def _vocabulary(mapping: Mapping[Any, Any]) -> SourceTensor | None:
    """Return the keys of {key: row} or {row: key} in row order, or None for any other mapping."""
    sides = list(mapping), list(mapping.values())
    types = [set(map(type, side)) for side in sides]
    if {int} not in types or not all(kinds in ({int}, {str}, {bytes}) for kinds in types):
        return None
    count = len(mapping)
    orders = []
    for rows, keys, kinds in zip(sides, sides[::-1], types, strict=True):
        if kinds == {int} and min(rows) == 0 and max(rows) == count - 1:
            by_row = dict(zip(rows, keys, strict=True))
            if len(by_row) == count:
                orders.append([by_row[row] for row in range(count)])
    if orders and orders[0] == orders[-1]:
        return _key_list(orders[0])
    return UnreadableTensor(
        "a dict",
        (count,),
        "it does not plainly give one key to each row from 0; pass key_column=False, and the keys "
        "in the order of the rows as keys=",
    )
