"""This module provides film ratings, either synthetic or read from a MovieLens file."""

import codecs
import contextlib
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Ratings(NamedTuple):
    """`Ratings` holds a data set in which each rating is a user, an item and a number of stars.

    Users and items are renumbered from 0, in the order of their original ids.
    """

    users: NDArray[np.int64]
    items: NDArray[np.int64]
    stars: NDArray[np.float32]
    user_ids: list[int]
    titles: list[str]


class BadFile(Exception):
    """A `BadFile` error means that a ratings or movies file cannot be read or parsed."""


def make(users: int = 1000, items: int = 800, count: int = 120_000) -> Ratings:
    """Make ratings in which users like some genres more than others, and some films are better."""
    genres = ("Comedy", "Drama", "Horror", "Musical", "Thriller", "Western")
    rng = np.random.default_rng(0)
    genre, quality = rng.integers(len(genres), size=items), rng.normal(0, 0.5, items)
    taste = rng.normal(0, 0.8, (users, len(genres)))
    user, item = np.divmod(rng.choice(users * items, count, replace=False), items)
    stars = 3.2 + taste[user, genre[item]] + quality[item] + rng.normal(0, 0.4, count)
    halves = (np.round(2 * stars) / 2).clip(0.5, 5).astype(np.float32)
    titles = [f"{genres[g]} no. {number}" for number, g in enumerate(genre)]
    return Ratings(user, item, halves, list(range(users)), titles)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _records(path: Path, *columns: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the named columns of each record under the header."""
    text = io.StringIO(_text(path), newline=None)
    wanted = [column.lower() for column in columns]
    for above, line in enumerate(text, 1):  # noqa: B007 (it numbers the lines below)
        delimiter = max(",;\t|", key=line.count)
        header = [re.sub("[^a-z]", "", name.lower()) for name in line.split(delimiter)]
        if set(wanted) <= set(header):
            break
    else:
        raise BadFile(f"{path} has no header with the columns {', '.join(columns)}")
    positions = [header.index(name) for name in wanted]
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            number = above + reader.line_num
            if not "".join(record).strip():
                continue
            # In a comma-separated file, a decimal comma adds a field. Without this check, it would
            # silently shift the columns.
            if len(record) <= max(positions) or "".join(record[len(header) :]).strip():
                raise BadFile(f"{path}, line {number}: {len(record)} fields, not {len(header)}")
            yield number, [record[position].strip() for position in positions]
    except csv.Error as error:
        raise BadFile(f"{path}, line {above + reader.line_num}: {error}") from None


def _id(path: Path, line: int, column: str, field: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,18})([.,]0)?", field)):
        raise BadFile(f"{path}, line {line}: {column} {field[:40]!r} is not a whole number")
    return int(match[1])


def _stars(path: Path, line: int, field: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (stars := float(field.replace(",", "."))) <= 5:
            return stars
    raise BadFile(f"{path}, line {line}: rating {field[:40]!r} is not a number from 0 to 5")


def read(path: Path) -> Ratings:
    """Read ratings.csv, with titles from the movies.csv beside it if there is one."""
    users, items, stars = [], [], []
    for line, (user, item, rating) in _records(path, "userId", "movieId", "rating"):
        users.append(_id(path, line, "userId", user))
        items.append(_id(path, line, "movieId", item))
        stars.append(_stars(path, line, rating))
    if len(stars) < 10:
        raise BadFile(f"{path} has {len(stars)} ratings; training and testing need at least 10")
    titles = {}
    if (movies := path.with_name("movies.csv")).exists():
        for line, (item, title) in _records(movies, "movieId", "title"):
            titles[_id(movies, line, "movieId", item)] = title
    user_ids, user_numbers = np.unique(users, return_inverse=True)
    item_ids, item_numbers = np.unique(items, return_inverse=True)
    names = [titles.get(item, f"movie {item}") for item in item_ids.tolist()]
    return Ratings(
        user_numbers, item_numbers, np.array(stars, np.float32), user_ids.tolist(), names
    )
