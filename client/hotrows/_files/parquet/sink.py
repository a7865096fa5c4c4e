"""This module exports a table as a Parquet file."""

from typing import BinaryIO

import numpy as np

from hotrows._common.chunks import Chunk
from hotrows._common.table_file import METADATA_KEY, TableMetadata
from hotrows._files.optional_imports import require
from hotrows._files.sink import Sink


class ParquetSink(Sink):
    """A `ParquetSink` writes a column `row` of lists and, for a keyed table, a column `key`."""

    def __init__(self, file: BinaryIO, about: TableMetadata, num_rows: int) -> None:
        pa, settings = require("pyarrow"), about.settings
        self._dim = settings.dim
        # float32 holds the narrower dtypes exactly, and every reader supports it.
        fields = [("row", pa.list_(pa.float32(), settings.dim))]
        if settings.num_rows is None:
            fields.insert(0, ("key", pa.type_for_alias(settings.key_type)))
        self._schema = pa.schema(fields, metadata={METADATA_KEY: about.to_json()})
        self._writer = require("pyarrow.parquet").ParquetWriter(
            file,
            self._schema,
            use_dictionary=False,
            write_statistics=["key"],
            write_page_checksum=True,
        )

    def add(self, chunk: Chunk) -> None:
        pa = require("pyarrow")
        values = pa.array(np.ascontiguousarray(chunk.rows, np.float32).reshape(-1))
        columns = [pa.FixedSizeListArray.from_arrays(values, self._dim)]
        if "key" in self._schema.names:
            columns.insert(0, pa.array(chunk.keys, self._schema.field("key").type))
        if len(chunk.rows):
            self._writer.write_batch(pa.record_batch(columns, schema=self._schema))

    def finish(self) -> None:
        self._writer.close()

    def close(self) -> None:
        """Close the writer.

        Otherwise pyarrow would write the footer to a closed file during garbage collection.
        """
        try:
            self._writer.close()
        finally:
            self._writer.is_open = False
