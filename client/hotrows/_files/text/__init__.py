"""This package handles CSV, TSV, word2vec, fastText and GloVe files. See docs/text-files.md.

Most of its modules import pyarrow, which is optional and slow to import, so they are imported at
first use.
"""

from pathlib import Path

from hotrows._files.optional_imports import require
from hotrows._files.sink import Sink
from hotrows._files.source import ReadOptions, Source
from hotrows._files.text.sinks import CsvSink, TsvSink, Word2vecBinarySink, Word2vecSink

FORMATS = ("csv", "tsv", "word2vec", "word2vec-binary", "glove", "fasttext")

SINKS: dict[str, type[Sink]] = {
    "csv": CsvSink,
    "tsv": TsvSink,
    "word2vec": Word2vecSink,
    "word2vec-binary": Word2vecBinarySink,
}


def open_text(path: Path, options: ReadOptions) -> Source:
    """Detect which of `FORMATS` a file is in, gzipped or not, and open it."""
    require("pyarrow")
    from hotrows._files.text.sniff import sniff

    return sniff(path, options)
