"""These tests check that a frame gives the same key column or error as CSV and as Parquet."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from binary_support import assert_rejected, pairs

INDEX = "__index_level_0__"
IDS = [70, 12, 95, 31, 48, 66]
FLOATS = [float(key) for key in IDS]
COUNT, FILTERED = [0, 1, 2, 3, 4, 5], [0, 1, 2, 4, 5, 6]
YEARS = [1999, 2001, 1984, 2010, 1975, 2020]
TITLES = ["Up", "Big", "Jaws", "Heat", "Rio", "Elf"]
DATES = [f"2024-01-0{day + 1}" for day in COUNT]
ROWS = [[row + 0.5, row - 0.25] for row in COUNT]
XY = {"x": [row[0] for row in ROWS], "y": [row[1] for row in ROWS]}
EMB = {"emb": ROWS}


@pytest.fixture(params=["csv", "parquet"])
def save(request, tmp_path):
    def save(columns):
        path = tmp_path / f"t.{request.param}"
        if request.param == "parquet":
            index = {"index_columns": [INDEX] if INDEX in columns else []}
            pq.write_table(pa.table(columns, metadata={"pandas": json.dumps(index)}), path)
        else:
            with path.open("w", newline="") as file:
                names = ["" if name == INDEX else name for name in columns]
                csv.writer(file).writerows([names, *zip(*columns.values(), strict=True)])
        return path

    return save


@pytest.mark.parametrize(
    ("columns", "meant"),
    [
        ({INDEX: FILTERED, "customer": IDS} | XY, "customer"),
        ({INDEX: FILTERED, "productid": IDS} | XY, "productid"),
        ({INDEX: FILTERED, "product": FLOATS} | XY, "product"),
        ({"customer": IDS, **EMB, "updated": DATES}, "customer"),
        ({"product": IDS, "title": TITLES} | EMB, "product"),
        ({"product": FLOATS, "title": TITLES} | EMB, "product"),
        ({"title": TITLES, "product": IDS} | XY, "product"),
        ({"product": IDS, "group_id": [1, 2] * 3} | EMB, "product"),
        ({INDEX: IDS, "year": YEARS} | EMB, 0),
        ({INDEX: IDS, "title": TITLES} | EMB, 0),
        ({"product": FLOATS} | EMB, "product"),
        ({"product": FLOATS} | XY, "product"),
        ({"0": FLOATS, "1": XY["x"], "2": XY["y"]}, "0"),
        ({"0": XY["x"], "1": XY["y"], "2": FLOATS}, "2"),
    ],
)
def test_an_ambiguous_key_is_rejected_and_the_suggested_option_works(save, columns, meant):
    path = save(columns)
    options = {"header": True} if "0" in columns and path.suffix == ".csv" else {}
    assert_rejected(path, "may be .*key_column=", **options)
    if "title" in columns and "x" in columns:
        options["vector_column"] = ["x", "y"]
    assert pairs(path, key_column=meant, key_type="int64", **options) == (IDS, ROWS)


def test_a_single_column_of_repeated_integers_is_ambiguous(save):
    assert_rejected(
        save({"year": [1999, 2001] * 3} | EMB), "key_column='year', or key_column=False"
    )


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        (XY, None),
        ({"score": XY["x"], "weight": [1.0] * 6} | EMB, None),
        ({INDEX: IDS} | XY, IDS),
        ({INDEX: TITLES, "score": XY["x"]} | EMB, TITLES),
        ({INDEX: COUNT, "title": TITLES} | XY, TITLES),
        ({INDEX: COUNT, "product": IDS, "score": XY["x"]} | EMB, IDS),
        ({INDEX: FILTERED, "userid": IDS} | XY, IDS),
        ({INDEX: FILTERED, "title": TITLES, "movieId": IDS, "year": YEARS} | EMB, IDS),
    ],
)
def test_an_unambiguous_key_needs_no_option(save, columns, keys):
    assert pairs(save(columns)) == (keys, ROWS)
