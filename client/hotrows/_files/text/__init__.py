"""This package handles CSV, TSV, word2vec, fastText and GloVe files. See docs/text-files.md.

Most of its modules import pyarrow, which is optional and slow to import, so they are imported at
first use.
"""

from functools import partial
from pathlib import Path
from typing import BinaryIO

from hotrows._common.files import reporting_file_errors
from hotrows._common.table_file import TableMetadata
from hotrows._files.optional_imports import require
from hotrows._files.sink import Sink
from hotrows._files.source import ReadOptions, Source

_WRITTEN_FORMATS = "csv", "tsv", "word2vec", "word2vec-binary"
FORMATS = *_WRITTEN_FORMATS, "glove", "fasttext"


def open_text(path: Path, options: ReadOptions) -> Source:
    """Detect which of `FORMATS` a file is in, gzipped or not, and open it."""
    require("pyarrow")
    from hotrows._files.text.sniff import sniff

    with reporting_file_errors(str(path)):
        return sniff(path, options)


def _open_sink(format: str, file: BinaryIO, about: TableMetadata, num_rows: int) -> Sink:
    require("pyarrow")
    from hotrows._files.text.sinks import DelimitedSink, Word2vecSink

    if format in ("csv", "tsv"):
        return DelimitedSink(file, about.settings, "," if format == "csv" else "\t")
    return Word2vecSink(file, num_rows, about.settings.dim, binary=format == "word2vec-binary")


SINKS = {format: partial(_open_sink, format) for format in _WRITTEN_FORMATS}
