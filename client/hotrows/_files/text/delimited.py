"""This module reads CSV and TSV files."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrows._common.formatting import brief
from hotrows._files.infer import text_header
from hotrows._files.infer.text_cells import is_number, is_printed_array
from hotrows._files.infer.text_columns import TextColumnChoice, TextColumnChooser
from hotrows._files.source import ReadOptions
from hotrows._files.text import records, spreadsheet
from hotrows._files.text.concatenation import ConcatenationChecker
from hotrows._files.text.file import TextFile
from hotrows._files.text.floats import parse_floats, split_vectors
from hotrows._files.text.keys import reject_altered, reject_blank
from hotrows._files.text.lines import (
    LineBlock,
    StringArray,
    after_line,
    as_block,
    first_true,
    matches,
    sample_lines,
    to_mask,
)
from hotrows._files.text.reader import TextReader

_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_TOTALS = ("Total", "TOTAL", "Totals", "Grand Total", "Sum", "SUM")
# This gives the key type that the name of an export's key column stands for.
_EXPORTED = {name: key_type for key_type, name in spreadsheet.KEY_NAMES.items()}


class DelimitedReader(TextReader[LineBlock]):
    """A `DelimitedReader` reads CSV or TSV with a column per dimension, or a vector per cell."""

    def __init__(self, file: TextFile, options: ReadOptions, delimiter: str, sep_line: int) -> None:
        super().__init__(file, options)
        self._delimiter = delimiter
        texts = dict(sample_lines(after_line(sep_line, records.records(file, delimiter))))
        rows = [
            text_header.SampleRow(line, cells)
            for line, text in texts.items()
            if (cells := records.cells(text, delimiter))
        ]
        if not rows:
            raise file.error("it has no rows")
        for index, (line, cells) in enumerate(rows[:-1] if delimiter == " " else []):
            if cells[0] != "#" or all(map(is_number, cells[1:])):
                break
            # np.savetxt's header has an extra "#" cell, so treat it as a title.
            rows[index] = text_header.SampleRow(line, ["#"])
        padded = {
            line for line, text in texts.items() if text.removesuffix('""').endswith(delimiter)
        }
        layout = text_header.find_layout(options.header, rows, padded)
        texts = {line: text.rstrip(delimiter) for line, text in texts.items()}
        top = layout.header
        self._concatenation = ConcatenationChecker(
            options, delimiter, top, texts[top.line] if top else ""
        )
        # Check this before choosing the columns, because a repeated header would mislead that
        # choice.
        self._concatenation.check(
            as_block(file, {row.line: texts[row.line] for row in layout.rows})
        )
        self._width = layout.width
        self._skipped = layout.header.line if layout.header else layout.rows[0].line - 1
        choice = TextColumnChooser(options, layout).choose()
        key = choice.key
        self._key = key.index if key else None
        self._values = [column.index for column in choice.values]
        self._exported_key_type = _EXPORTED.get(key.name or "") if key else None
        line = (layout.rows or rows)[0].line
        if not layout.rows and not self._exported_key_type:
            raise file.error(text_header.NOT_A_TABLE)
        self._in_one_cell = len(choice.values) == 1 and choice.values[0].is_vector
        if self._in_one_cell and is_printed_array(cell := choice.values[0].cells[0]):
            cause = "is a printed array, which may have lost digits; save it with tolist()"
            raise file.error(f"{brief(cell)} {cause}", line)
        self._decimal = options.decimal or self._find_decimal(choice, line)
        self._set_dim(self._find_dim(choice), line)

        if key is None and options.key_type:
            raise file.error("it has no keys for key_type=; pass key_column=", line)
        given = options.key_type or self._exported_key_type
        count = self._first_pass(detect_keys=key is not None and not given)
        key_type = (given or self._key_type()) if key else None
        # An index of 0, 1, 2... adds nothing to the order of the rows, so the table is dense.
        counter = key and key.is_index and self._key_types.counts_up and options.key_column is None
        if counter and not given and key_type == "int64" and count:
            key_type = None
        details = self._details(layout, choice, keyed=key_type is not None)
        self._set_found("tsv" if delimiter == "\t" else "csv", count, key_type, details)

    def _find_decimal(self, choice: TextColumnChoice, line: int) -> str:
        cells = [cell for column in choice.values for cell in column.cells]
        commas = [cell for cell in cells if "," in cell and is_number(cell)]
        if self._in_one_cell or len(commas) <= sum("." in cell for cell in cells):
            return "."
        if all(map(_THOUSANDS.fullmatch, commas)):
            cause = f"the comma in {brief(commas[0])} may mark thousands; if not, pass decimal=','"
            raise self._file.error(cause, line)
        return ","

    def _find_dim(self, choice: TextColumnChoice) -> int:
        if not self._in_one_cell:
            return len(choice.values)
        cells = (cell.strip("[]{}()") for cell in choice.values[0].cells)
        comma = " " if self._decimal == "." else "."
        return Counter(len(cell.replace(",", comma).split()) for cell in cells).most_common(1)[0][0]

    def _details(
        self, layout: text_header.TextLayout, choice: TextColumnChoice, keyed: bool
    ) -> dict[str, str]:
        values = choice.values
        unused = choice.unused + ([choice.key] if choice.key and not keyed else [])
        details = {
            "delimiter": repr(self._delimiter),
            "decimal": repr(self._decimal),
            "header": f"line {layout.header.line}" if layout.header else "none",
            "key column": str(choice.key) if keyed else "none",
            "values": str(values[0]) if len(values) == 1 else f"{values[0]} to {values[-1]}",
            "skipped": ", ".join(f"line {title.line}" for title in layout.titles),
            "unused": ", ".join(map(str, unused[:8])) + (", ..." if unused[8:] else ""),
        }
        return {what: found for what, found in details.items() if found}

    def _blocks(self) -> Iterator[LineBlock]:
        gap = None
        for block in after_line(self._skipped, records.records(self._file, self._delimiter)):
            block = replace(block, texts=pc.ascii_rtrim(block.texts, self._delimiter))
            self._concatenation.check(block)
            empty = matches(block.texts, rf'(?:""|[ \x{ord(self._delimiter):02x}])*')
            if gap is None and (index := first_true(empty)) is not None:
                gap = block.numbers[index]
            block = block.filter(~empty)
            if len(block):
                # pandas writes a row of NaN as blank cells. In a dense table, skipping that row
                # would shift every later id.
                if self._key is None and gap is not None and gap < block.numbers[-1]:
                    raise self._file.error("every value is blank", int(gap))
                yield block

    def _cells(self, block: LineBlock, wanted: list[int]) -> list[StringArray]:
        return records.columns(block, self._delimiter, self._width, wanted)

    def _keys(self, block: LineBlock) -> StringArray:
        assert self._key is not None
        (keys,) = self._cells(block, [self._key])
        reject_blank(keys, block)
        return keys

    def _parse(self, block: LineBlock) -> tuple[StringArray | None, NDArray[np.float32]]:
        keys = None
        if self._key is None:
            columns = self._cells(block, self._values)
        else:
            keys, *columns = self._cells(block, [self._key, *self._values])
            keys = self._checked(keys, block)
        if not self._in_one_cell:
            cells = pa.concat_arrays(columns)
            return keys, parse_floats(cells, block, self._decimal, by_column=True)
        vectors = split_vectors(columns[0], block, self._decimal)
        counts = np.diff(vectors.offsets)
        if (bad := first_true(counts != self._dim)) is not None:
            raise block.error(bad, f"the vector has {counts[bad]} values, not {self._dim}")
        return keys, parse_floats(vectors.flatten(), block, self._decimal)

    def _checked(self, keys: StringArray, block: LineBlock) -> StringArray:
        reject_blank(keys, block)
        if self._exported_key_type:
            return spreadsheet.unprotected(keys)
        if self.found.key_type == "string" and not self._options.key_type:
            # Two stray quotes, as in a TSV file of unescaped tokens, would merge the rows between
            # them into one key.
            swallowed = to_mask(pc.match_substring(keys, "\n")) & (
                np.asarray(pc.count_substring(keys, self._delimiter)) >= self._width - 1
            )
            if (bad := first_true(swallowed)) is not None:
                cause = "a quoted key seems to run over other rows; if not, pass key_type='string'"
                raise block.error(bad, cause)
            reject_altered(keys, block)
            if block.numbers[-1] == self._last_line and keys[-1].as_py() in _TOTALS:
                cause = "the last row looks like totals; if it is not, pass key_type='string'"
                raise block.error(-1, cause)
        return keys
