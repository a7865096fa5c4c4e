"""This module reads a HugeCTR sparse model: a folder with files of raw keys and float32 rows."""

import os

import numpy as np

from hotrows._common.errors import InvalidRequest
from hotrows._common.table_file import Span
from hotrows._files.infer.key_choice import has_32_bit_keys
from hotrows._files.source import ReadOptions, Source, reject_other_options
from hotrows._files.tensor_source import TensorSource
from hotrows._files.tensors import FileTensor

FILES = ("key", "emb_vector")


def open_hugectr(folder: str, options: ReadOptions) -> Source:
    allowed = ["key_column"] if options.key_column is False else []
    reject_other_options(options, "a HugeCTR model", *allowed)
    key_path, row_path = (os.path.join(folder, name) for name in FILES)
    key_size, row_size = os.path.getsize(key_path), os.path.getsize(row_path)
    # The file does not say whether the keys are signed.
    key_dtype = np.dtype("<u8" if options.key_type == "uint64" else "<i8")
    if has_32_bit_keys(key_path, key_size, row_size, options.dim):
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
    rows = FileTensor.at(row_path, Span(np.dtype("<f4"), (count, dim)))
    details = {"rows": "file 'emb_vector'", "dim": "from the sizes of the files"}
    keys = None
    if options.key_column is not False:
        keys = FileTensor.at(key_path, Span(key_dtype, (count,)))
        details["keys"] = f"file 'key', as {key_dtype.name}"
    return TensorSource(folder, "hugectr", options, rows, keys, details)
