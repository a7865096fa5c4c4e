"""This module reads a HugeCTR sparse model: a folder with a file of raw keys and a file of raw
float32 rows.
"""

import os

import numpy as np

from hotrows._common.errors import InvalidRequest
from hotrows._common.table_file import Span
from hotrows._files.options import allow_only
from hotrows._files.source import ReadOptions, Source
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import Stored

FILES = ("key", "emb_vector")
_SAMPLE_KEYS = 4096


def open_hugectr(folder: str, options: ReadOptions) -> Source:
    allow_only(options, "a HugeCTR model")
    key_path, row_path = (os.path.join(folder, name) for name in FILES)
    key_size, row_size = os.path.getsize(key_path), os.path.getsize(row_path)
    # The file does not say whether the keys are signed.
    key_dtype = np.dtype("<u8" if options.key_type == "uint64" else "<i8")
    if _has_32_bit_keys(key_path, key_size, row_size, options.dim):
        key_dtype = np.dtype("<u4")
    count, extra = divmod(key_size, key_dtype.itemsize)
    if extra:
        raise InvalidRequest(f"'key' is cut short: {key_size:,} bytes are not whole int64 keys")
    dim = row_size // (4 * count) if count else options.dim
    if dim is None and not row_size:
        raise InvalidRequest("it has no rows to tell their length; pass dim=")
    if not dim or row_size != 4 * count * dim:
        raise InvalidRequest(
            f"one of its files is cut short: the {row_size:,} bytes of 'emb_vector' are not "
            f"float32 rows for the {count:,} keys of 'key'"
        )
    rows = Stored.at(row_path, Span(np.dtype("<f4"), (count, dim)))
    details = {"rows": "file 'emb_vector'", "dim": "from the sizes of the files"}
    if options.key_column is False:
        return TensorSource(folder, "hugectr", options, rows, details=details)
    keys = Stored.at(key_path, Span(key_dtype, (count,)))
    details["keys"] = f"file 'key', as {key_dtype.name}"
    return TensorSource(folder, "hugectr", options, rows, keys, details=details)


def _has_32_bit_keys(path: str, key_size: int, row_size: int, given: int | None) -> bool:
    """Return whether a HugeCTR key file holds uint32 keys, or raise if the user must decide.

    The file sizes alone cannot tell. If uint32 keys were read as int64, pairs of keys and pairs of
    rows would merge, and the sizes would still be consistent.
    """
    if key_size < 12 or key_size % 4 or not row_size or row_size % key_size:
        return False
    dim = row_size // key_size
    if given not in (None, dim):
        return False
    halves = np.fromfile(path, "<u4", min(key_size // 4, _SAMPLE_KEYS))
    # If the keys are 64-bit ids, their upper halves repeat. If they are 64-bit hashes, their halves
    # span the whole 32-bit range.
    distinct = len(np.unique(halves)) == len(halves)
    likely = distinct and halves.max() < 2**31
    if likely and given is None:
        otherwise = "" if key_size % 8 else f", or dim={2 * dim} if they are int64"
        raise InvalidRequest(f"'key' seems to hold uint32 keys; pass dim={dim} if so{otherwise}")
    if distinct and given and not likely:
        raise InvalidRequest(
            f"its rows have dim={given} only if 'key' holds uint32; if it does, rewrite it with "
            "np.fromfile(path, 'uint32').astype('int64').tofile(path)"
        )
    return bool(likely)
