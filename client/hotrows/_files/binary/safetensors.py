"""This module reads safetensors files.

It does not use the safetensors library, because that memory-maps the file, and the mapped pages of
a large table would count as the process's memory.
"""

import json
import math
import os
from typing import Any

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._common.table_file import DTYPES, METADATA_KEY, ROWS, Span, TableMetadata
from hotrows._files.binary.exported import open_exported
from hotrows._files.infer.named_tensors import open_named
from hotrows._files.source import ReadOptions, Source, reject_other_options
from hotrows._files.tensors import FileTensor, SourceTensor, UnreadableTensor, check_size

_MAX_HEADER_BYTES = 100_000_000  # The format's limit.


def is_safetensors(magic: bytes) -> bool:
    return magic[8:9] == b"{" and int.from_bytes(magic[:8], "little") <= _MAX_HEADER_BYTES


def open_safetensors(path: str, options: ReadOptions) -> Source:
    reject_other_options(options, "safetensors", "tensor", "key_column")
    tensors, file_metadata = _read_header(path)
    if METADATA_KEY in file_metadata and options.tensor in (None, ROWS):
        about = TableMetadata.from_json(file_metadata[METADATA_KEY], path)
        if about.shard is not None:
            raise InvalidRequest(
                f"it holds only the part of its table that shard {brief(about.shard)} has; "
                "export the table from all the shards, or join them with `hotrows reshard`"
            )
        return open_exported(path, tensors, about, options)
    return open_named(path, "safetensors", tensors, options)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a name appears twice")
    return fields


def _read_header(path: str) -> tuple[dict[str, SourceTensor], dict[str, Any]]:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        magic = file.read(9)
        if not is_safetensors(magic):
            raise InvalidRequest(f"it does not start as safetensors do, but with {brief(magic)}")
        start = 8 + int.from_bytes(magic[:8], "little")
        if start > size:
            raise InvalidRequest(f"it is cut short in its header, at byte {size:,} of {start:,}")
        file.seek(8)
        text = file.read(start - 8)
    try:
        fields = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        file_metadata = dict(fields.pop("__metadata__", None) or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"its safetensors header is damaged: {str(error)[:200]}") from None
    tensors = {name: _tensor(path, start, name, entry) for name, entry in fields.items()}
    # The tensors must have no gaps or overlaps, so that a damaged offset is always detected.
    end = 0
    for (first, last), name in sorted((e["data_offsets"], name) for name, e in fields.items()):
        if first != end:
            raise InvalidRequest(
                f"its header is damaged: tensor {brief(name)} starts at {first:,}, not {end:,}"
            )
        end = last
    check_size("it", start + end, size)
    return tensors, file_metadata


def _tensor(path: str, start: int, name: str, entry: Any) -> SourceTensor:
    damaged = f"its header is damaged: tensor {brief(name)}"
    try:
        kind, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        numbers = (*shape, first, last, last - first)
        if not isinstance(kind, str) or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise InvalidRequest(f"{damaged} is described as {brief(entry)}") from None
    if kind not in DTYPES:
        return UnreadableTensor(brief(kind), shape, "convert it to float32 first")
    if math.prod(shape) * DTYPES[kind].itemsize != last - first:
        raise InvalidRequest(f"{damaged}, {kind} {list(shape)}, is given {last - first:,} bytes")
    return FileTensor.at(path, Span(DTYPES[kind], shape, start + first))
