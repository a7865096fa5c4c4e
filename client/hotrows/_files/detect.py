"""This module detects the format of a source and opens it with the matching reader."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotrows._common.errors import InvalidRequest
from hotrows._common.files import extension, file_error, is_path, reporting_file_errors, to_path
from hotrows._common.formatting import brief
from hotrows._files import in_memory, text
from hotrows._files.binary import checkpoint, hugectr, npy
from hotrows._files.binary.safetensors import is_safetensors, open_safetensors
from hotrows._files.parquet.parts import MAGIC, find_parts
from hotrows._files.parquet.reader import ParquetSource
from hotrows._files.source import ReadOptions, Source, check_options
from hotrows._files.tensor_source import SourceWithKeys
from hotrows._files.text.file import TextFile
from hotrows._files.validated_source import FileChangeDetector, ValidatedSource

_OPENERS: dict[str, Callable[[str, ReadOptions], Source]] = {
    "npy": npy.open_npy,
    "npz": npy.open_npz,
    "safetensors": open_safetensors,
    "torch": checkpoint.open_checkpoint,
    "parquet": lambda path, options: ParquetSource(path, [path], options),
}
FORMATS = (*_OPENERS, "hugectr", *text.FORMATS)

_EXTENSIONS = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".pt": "torch",
    ".pth": "torch",
    ".ckpt": "torch",
}
# These are the magic bytes of unsupported files that users may try to load as tables.
_UNSUPPORTED = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"\x89HDF\r\n": "HDF5; read the array with h5py, and load that",
    b"ARROW1\0\0": "an Arrow or Feather file; save it as Parquet",
}


def open_source(source: Any, options: ReadOptions) -> Source:
    """Open a file, a folder or an array in memory."""
    name = _local_path(source) if is_path(source) else in_memory.NAME
    changes = FileChangeDetector()
    with reporting_file_errors(name):
        options = check_options(options)
        # With keys=, the key type applies to those keys, and the reader supplies only the rows.
        own = options if options.keys is None else replace(options, keys=None, key_type=None)
        if is_path(source):
            opened = _open_path(name, own, changes)
        elif options.format not in (None, "array"):
            raise InvalidRequest("format= does not apply to an array in memory")
        else:
            if options.keys is None:
                in_memory.reject_indexed_series(source)
            opened = in_memory.open_array(source, own)
        if options.keys is not None:
            opened = _with_keys(opened, options, changes)
        return ValidatedSource(opened, changes, options)


def _local_path(source: Any) -> str:
    path = to_path(source)
    if "://" in path and not os.path.exists(path):
        raise file_error(path, "only local files are read; download it first")
    return str(Path(path))


def _with_keys(source: Source, options: ReadOptions, changes: FileChangeDetector) -> Source:
    if not is_path(options.keys):
        return SourceWithKeys(source, in_memory.key_tensor(options.keys, options), "keys=", options)
    path = _local_path(options.keys)
    changes.add(path)
    with reporting_file_errors(path):
        keys = npy.npy_tensor(path)
    return SourceWithKeys(source, keys, path, options)


def _open_path(path: str, options: ReadOptions, changes: FileChangeDetector) -> Source:
    if options.format not in (None, *FORMATS):
        raise InvalidRequest(
            f"format must be one of {', '.join(FORMATS)}, not {brief(options.format)}"
        )
    if os.path.isdir(path):
        return _open_folder(path, options, changes)
    changes.add(path)
    format = options.format or _format_of(path)
    if format == "hugectr":
        raise InvalidRequest(
            "a HugeCTR model is a folder; name the one with 'key' and 'emb_vector'"
        )
    if format in _OPENERS:
        return _OPENERS[format](path, options)
    return text.open_text(Path(path), options)


def _open_folder(folder: str, options: ReadOptions, changes: FileChangeDetector) -> Source:
    files = [os.path.join(folder, name) for name in hugectr.FILES]
    format = options.format or ("hugectr" if any(map(os.path.isfile, files)) else "parquet")
    if format == "hugectr":
        for path in files:
            changes.add(path, may_be_empty=True)
        return hugectr.open_hugectr(folder, options)
    if format != "parquet":
        raise InvalidRequest(f"it is a folder, but format={format!r} is of a file")
    parts = find_parts(folder)
    for path in parts:
        changes.add(path)
    return ParquetSource(folder, parts, options)


def _format_of(path: str) -> str | None:
    """Return a file's binary format, or None if the text readers should handle the file."""
    with open(path, "rb") as file:
        head = file.read(32)
    if head.startswith(npy.MAGIC):
        return "npy"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _format_of_zip(path)
    if head.startswith(MAGIC + b"\x15"):  # A text file could also start with "PAR1".
        return "parquet"
    if is_safetensors(head):
        return "safetensors"
    if head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"):
        if checkpoint.LEGACY_MAGIC in head:
            return "torch"
        raise InvalidRequest(
            "it is a disallowed pickled object, and loading that could run code; save the rows "
            "with np.save, torch.save or gensim's save_word2vec_format"
        )
    for magic, what in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise InvalidRequest(f"it is {what}")
    if os.path.basename(path) in hugectr.FILES:
        return None if TextFile(Path(path), None).looks_like_table else "hugectr"
    format = _EXTENSIONS.get(extension(path)[0])
    if not format or TextFile(Path(path), None).looks_like_table:
        return None
    if head.startswith(b"\x1f\x8b"):
        raise InvalidRequest(f"gzipped {format} is not read; unpack it first")
    return format


def _format_of_zip(path: str) -> str:
    with npy.open_zip(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return "torch"
    if any(name.endswith(".npy") for name in names):
        return "npz"
    if "xl/workbook.xml" in names:
        raise InvalidRequest("it is an Excel workbook; save the sheet as CSV")
    raise InvalidRequest("it is a zip archive, but no .npz or torch checkpoint; unpack it first")
