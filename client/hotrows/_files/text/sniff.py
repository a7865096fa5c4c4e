"""This module detects a text file's format and delimiter, and checks the options against them."""

import re
from pathlib import Path

from hotrows._common.errors import InvalidRequest
from hotrows._common.formatting import brief
from hotrows._files.infer.text_cells import is_value, is_vector
from hotrows._files.source import ReadOptions, Source, reject_other_options
from hotrows._files.text import records, spreadsheet, word2vec_binary, word2vec_text
from hotrows._files.text.delimited import DelimitedReader
from hotrows._files.text.file import TextFile
from hotrows._files.text.lines import lines, sample_lines

# The earlier delimiter wins a tie, because in "a;1,5" the comma is a decimal mark.
_DELIMITERS = "\t;,|"
_is_delimiter = re.compile(r'[^\w"\r\n.+\-\x00\x80-\U0010ffff]').fullmatch
# Excel uses such a line to declare the delimiter.
_SEP_LINE = re.compile(r'"?sep=(.?)"?[,;]*', re.IGNORECASE)
_DECIMAL_COMMAS = re.compile(r" -?[0-9]+,[0-9]+ -?[0-9]+,[0-9]+")
_QUOTED_NAMES = re.compile(r'"[^"]*"(?: "[^"]*")+')  # The header of R's write.table.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_JSON = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[\s*(?:\[\s*[-0-9"]|"[^"\n]*"\s*,)')
_COMPRESSED = {
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "lzma": rb"\]\0\0..\0\xff{8}",
    "Zstandard": rb"\(\xb5/\xfd",
    "LZ4": rb'\x04"M\x18',
    "7-Zip": rb"7z\xbc\xaf",
}

# These are the options that each family of formats accepts.
_SPACED_OPTIONS = "encoding", "header", "decimal"
_DELIMITED_OPTIONS = *_SPACED_OPTIONS, "delimiter", "key_column", "vector_column"


def sniff(path: Path, options: ReadOptions) -> Source:
    """Detect the format of a text file, and return its reader."""
    file = TextFile(path, options.encoding)
    _check_text_options(options)
    _check_is_unpacked(file)
    format = options.format
    if format == "word2vec-binary" or (format is None and _is_binary(file)):
        reject_other_options(options, "binary word2vec", "encoding")
        return word2vec_binary.Word2vecBinaryReader(file, options)
    _check_is_text(file)
    if format is None and _JSON.match(file.head_text):
        raise file.error("it is JSON, which is not read; save it as Parquet or CSV")
    first = sample_lines(lines(file))
    if not first:
        raise file.error("it is empty")
    delimiter, sep_line = options.delimiter, 0
    if format in (None, "csv", "tsv"):
        if sep := _SEP_LINE.fullmatch(first[0][1]):
            delimiter, sep_line = delimiter or sep[1] or "\t", first[0][0]
        if not delimiter:
            delimiter = "\t" if format == "tsv" else _guess_delimiter(options, first)
        if delimiter:
            if not _is_delimiter(delimiter):
                raise file.error(f"{brief(delimiter)} cannot be a delimiter", sep_line)
            reject_other_options(options, "CSV or TSV", *_DELIMITED_OPTIONS)
            return DelimitedReader(file, options, delimiter, sep_line)
    allowed = ["key_column"] if options.key_column in (0, False) else []
    reject_other_options(options, "word2vec or GloVe text", *_SPACED_OPTIONS, *allowed)
    if options.key_column is False and options.key_type:
        raise file.error("key_type= does not apply with key_column=False")
    return word2vec_text.Word2vecTextReader(file, options, first)


def _check_text_options(options: ReadOptions) -> None:
    """Check the options that only text formats have. `open_source` has checked their types."""
    if options.delimiter is not None and not _is_delimiter(options.delimiter):
        raise InvalidRequest(
            f"delimiter= must be one ASCII mark, a tab or a space, not {brief(options.delimiter)}"
        )
    if options.decimal not in (None, ".", ","):
        raise InvalidRequest(f"decimal= must be '.' or ',', not {brief(options.decimal)}")


def _check_is_unpacked(file: TextFile) -> None:
    for name, magic in _COMPRESSED.items():
        if re.match(magic, file.head, re.DOTALL):
            raise file.error(f"it is compressed with {name}; unpack it first, or use gzip")
    if file.head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in file.head[:257]:
        raise file.error("it is a tar archive; unpack it first")


def _is_binary(file: TextFile) -> bool:
    """Return whether a count line is followed by binary float32 values.

    The size of a record proves nothing, because "0.1 0.x" and a line feed are as long as two
    floats.
    """
    counts = word2vec_binary.COUNT_LINE.match(file.head)
    if not counts:
        return False
    body = file.head[counts.end() :]
    rows = [words for line in body.split(b"\n", 20)[:20] if (words := line.split())]
    as_text = sum(any(is_value(word.decode("latin-1")) for word in row[1:][-2:]) for row in rows)
    if 2 * as_text > len(rows):
        return False
    text = body.decode(file.encoding, "replace")
    return file.suffix == ".bin" or "\ufffd" in text or bool(_CONTROL.search(text))


def _check_is_text(file: TextFile) -> None:
    is_export = file.head_text.startswith(tuple(spreadsheet.KEY_NAMES.values()))
    if is_export or word2vec_text.COUNT_LINE.match(file.head_text):
        return  # The keys of these files may contain any characters.
    start = file.head_text[:4096]
    if len(_CONTROL.findall(start)) * 50 > len(start) or "\0" in start[:64]:
        cause = "not text, nor another format that hotrows reads"
        for order, high, low in (("le", start[1::2], start[::2]), ("be", start[::2], start[1::2])):
            if 2 * high.count("\0") > len(high) > 4 * low.count("\0"):
                cause += f"; for UTF-16 with no byte order mark, pass encoding='utf-16-{order}'"
        raise file.error(cause)


def _guess_delimiter(options: ReadOptions, first: list[tuple[int, str]]) -> str | None:
    """Return the delimiter that leaves the least non-numeric text, or None for white space."""
    texts = [text for _, text in first[:24]]
    for mark in ",\t;":
        if any(texts[0].startswith(name + mark) for name in spreadsheet.KEY_NAMES.values()):
            return mark
    has_count_line = word2vec_text.COUNT_LINE.fullmatch(texts[0]) and "\t" not in texts[0]
    if options.format is None and has_count_line:
        return None
    if _QUOTED_NAMES.fullmatch(texts[0]) and any('" ' in text for text in texts[1:]):
        return " "
    text = "\n".join(texts)
    leftover: dict[str | None, int] = {}  # The non-numeric characters that each delimiter leaves.
    for mark in _DELIMITERS:
        rows = records.split(text, mark)
        split = 2 * sum(len(row) > 1 for row in rows) >= len(rows)
        if split or (mark == "," and _is_one_column(rows)):
            cells = (cell for row in rows for cell in row)
            others = (cell for cell in cells if not (is_value(cell) or is_vector(cell)))
            leftover[mark] = sum(len(cell.replace(" ", "")) for cell in others)
    if options.decimal == "," and (len(leftover) > 1 or '"' not in text):
        leftover.pop(",", None)
    words = None if options.format else _non_numeric_if_spaced(texts, options.decimal)
    if words is not None:
        leftover[None] = words
    return min(leftover, key=leftover.__getitem__, default=";" if options.decimal == "," else ",")


def _non_numeric_if_spaced(texts: list[str], decimal: str | None) -> int | None:
    """Return how many non-numeric characters remain if the lines are split at white space.

    Return None unless most lines have no tab and have a number among their last two words.
    """
    commas = decimal == "," or any(map(_DECIMAL_COMMAS.search, texts))

    def is_plain(word: str) -> bool:
        return is_value(word) and (commas or "," not in word)

    rows = [word2vec_text.words(text) for text in texts]
    fitting = sum(len(row) > 1 and any(map(is_plain, row[1:][-2:])) for row in rows)
    if 2 * fitting < len(rows) or 2 * sum("\t" in text for text in texts) > len(texts):
        return None
    return sum(len(word) for row in rows for word in row if not is_plain(word))


def _is_one_column(rows: list[list[str]]) -> bool:
    """Return whether most rows are one number, or one vector in brackets."""
    cells = [row[0] for row in rows if len(row) == 1]
    lone = sum(is_value(cell) or (cell[:1] in "[{(" and is_vector(cell)) for cell in cells)
    return 2 * lone >= len(rows)
