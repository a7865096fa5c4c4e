"""This module exports a table as CSV, TSV or word2vec.

The writers never seek, because the file may be a gzip stream.
"""

from typing import BinaryIO

import numpy as np

from hotrows._common.chunks import Chunk
from hotrows._common.table_file import TableMetadata
from hotrows._files.infer.text_columns import value_names
from hotrows._files.optional_imports import require
from hotrows._files.sink import Sink


class CsvSink(Sink):
    """A `CsvSink` writes a header, and then one line per row with one column per dimension."""

    _delimiter = ","

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        super().__init__(file, about, num_rows)
        require("pyarrow")
        from hotrows._files.text import spreadsheet

        settings = about.settings
        self._keyed = settings.num_rows is None
        names = value_names(settings.dim)
        if self._keyed:
            names.insert(0, spreadsheet.KEY_NAMES[settings.key_type])
        file.write(f"{self._delimiter.join(names)}\n".encode())

    def add(self, chunk: Chunk) -> None:
        from hotrows._files.text import spreadsheet, writing

        keys = None
        if self._keyed and chunk.keys is not None:
            keys = spreadsheet.key_cells(
                writing.as_text(chunk.keys), self._metadata.settings.key_type
            )
        self._file.write(writing.lines(keys, chunk.rows, self._delimiter))

    def finish(self) -> None:
        """Do nothing, because the format has no footer."""


class TsvSink(CsvSink):
    """A `TsvSink` writes the same as a `CsvSink`, but separates the cells with tabs."""

    _delimiter = "\t"


class Word2vecSink(Sink):
    """A `Word2vecSink` writes a count line, and then each key and its values as text."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        super().__init__(file, about, num_rows)
        require("pyarrow")
        from hotrows._files.text import writing

        self._words = writing.Word2vecKeys()
        file.write(f"{num_rows} {about.settings.dim}\n".encode())

    def add(self, chunk: Chunk) -> None:
        from hotrows._files.text import writing

        self._file.write(writing.lines(self._words.of(chunk), chunk.rows, " "))

    def finish(self) -> None:
        self._words.check()


class Word2vecBinarySink(Word2vecSink):
    """A `Word2vecBinarySink` writes a count line, then each key and its values as raw float32."""

    def add(self, chunk: Chunk) -> None:
        from hotrows._files.text import writing

        rows = np.ascontiguousarray(chunk.rows, "<f4")
        self._file.write(writing.binary_records(self._words.of(chunk), rows))
