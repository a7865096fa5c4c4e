"""This module reads binary word2vec files.

Such a file starts with a count line, which gives the number of rows and the dim. Each record is a
key, a space and the float32 values.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrows._common.strings import MAX_KEY_BYTES
from hotrows._files.source import ReadOptions
from hotrows._files.text.concatenation import SECOND_COUNT_LINE
from hotrows._files.text.file import TextFile, describe_decode_error
from hotrows._files.text.keys import reject_blank, reject_keys
from hotrows._files.text.lines import LineBlock, StringArray, first_true, matches
from hotrows._files.text.reader import TextReader

COUNT_LINE = re.compile(rb"([0-9]{1,30}) +([0-9]{1,30}) *\r?\n")


@dataclass(frozen=True)
class BinaryRecords(LineBlock):
    """A `BinaryRecords` is a block of binary word2vec records, whose `texts` are the keys."""

    vectors: list[bytes] = field(default_factory=list)


class Word2vecBinaryReader(TextReader[BinaryRecords]):
    """A `Word2vecBinaryReader` reads a binary word2vec file."""

    def __init__(self, file: TextFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        header = COUNT_LINE.match(file.head)
        if not header:
            raise file.error("word2vec starts with the count of rows and the dim", 1)
        self._declared = int(header[1])
        self._set_dim(int(header[2]), 1)
        count = self._first_pass(detect_keys=options.key_type is None)
        self._set_found("word2vec-binary", count, self._key_type(), {})

    def _blocks(self) -> Iterator[BinaryRecords]:
        size = 4 * self._dim
        count, data, at = 0, b"", -1
        for more in self._file.read():
            data = data[max(at, 0) :] + more
            at = 0 if at >= 0 else data.find(b"\n") + 1 or -1  # Skip the count line.
            keys, vectors = [], []
            while at >= 0 and 0 <= (space := data.find(b" ", at)) < len(data) - size:
                keys.append(data[at:space])
                at = space + 1 + size
                vectors.append(data[space + 1 : at])
            # The index of the first record beyond the declared count.
            extra = (self._declared or 0) - count
            if 0 <= extra < len(keys) and COUNT_LINE.match(
                keys[extra].lstrip(b"\n") + b" " + vectors[extra]
            ):
                raise self._file.error(f"record {count + extra + 1}: {SECOND_COUNT_LINE}")
            if keys:
                numbers = count + 1 + np.arange(len(keys))
                words = self._decoded(keys, count)
                yield BinaryRecords(self.name, words, numbers, "record", vectors)
                count += len(keys)
            if len(data) - at > size + 4 * MAX_KEY_BYTES:
                raise self._file.error(f"record {count + 1}: no space ends its key")
        if data[at:].strip(b"\r\n"):
            raise self._file.error(
                f"record {count + 1} is cut short; the header declares {self._declared} rows, "
                f"but the file has {count}"
            )

    def _decoded(self, keys: list[bytes], passed: int) -> StringArray:
        encoding = self._file.encoding
        words: list[str] = []
        try:
            for key in keys:
                # word2vec itself ends each record with a line feed, and old gensim did not.
                words.append(key.lstrip(b"\n").decode(encoding))
        except UnicodeDecodeError as error:
            location = f" in record {passed + len(words) + 1}"
            raise self._file.error(describe_decode_error(error, encoding, location)) from None
        return pa.array(words, pa.string())

    def _keys(self, block: BinaryRecords) -> StringArray:
        reject_blank(block.texts, block)
        cause = "has a NUL or a line feed; the file is damaged, or its dim is wrong"
        reject_keys(block.texts, block, matches(block.texts, r".*[\x00\n].*"), cause)
        return block.texts

    def _parse(self, block: BinaryRecords) -> tuple[StringArray, NDArray[np.float32]]:
        keys = self._keys(block)
        values = np.frombuffer(bytearray().join(block.vectors), "<f4")
        if (bad := first_true(~np.isfinite(values))) is not None:
            raise block.error(bad // self._dim, f"{values[bad]} is not a finite number")
        return keys, values.reshape(-1, self._dim)
